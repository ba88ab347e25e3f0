"""Where a batch is reduced and its state is kept."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

# LLVM holds back from a CPU's widest vectors unless asked.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@dataclasses.dataclass(frozen=True)
class Placement:
    """One device, or several that each hold the whole state."""

    sharding: Sharding

    @classmethod
    def default(cls) -> Self:
        device = jax.config.jax_default_device
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
        return cls(SingleDeviceSharding(device))

    @classmethod
    def of(cls, array: jax.Array) -> Self:
        sharding = array.sharding
        if len(sharding.device_set) == 1:
            return cls(SingleDeviceSharding(*sharding.device_set))
        if isinstance(sharding, NamedSharding):
            return cls(NamedSharding(sharding.mesh, PartitionSpec()))
        devices = np.array([shard.device for shard in array.global_shards])
        return cls(NamedSharding(Mesh(devices, "devices"), PartitionSpec()))

    @property
    def is_cpu(self) -> bool:
        return all(device.platform == "cpu" for device in self.sharding.device_set)

    def holds(self, array: jax.Array) -> bool:
        return array.sharding.device_set == self.sharding.device_set

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.sharding)

    def compile(self, function: Callable[..., Any]) -> Any:
        """`function` as a program that leaves its results here, and consumes its first argument."""
        return jax.jit(
            function,
            donate_argnums=0,
            out_shardings=self.sharding,
            compiler_options=_CPU_OPTIONS if self.is_cpu else None,
        )
