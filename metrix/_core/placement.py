"""Where a batch is reduced and its state is kept."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

T = TypeVar("T")

# Old releases of JAX lack the function, and new ones deprecate the class.
_on_one_device: Any = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)
_NO_MESH = Mesh(np.empty((), object), ())
# On a CPU, old releases wait for all inputs of a call that is given memory to reuse.
_DONATING_WAITS = jax.__version_info__ < (0, 10)
# LLVM holds back from a CPU's widest vectors unless asked.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@dataclasses.dataclass(frozen=True)
class Placement:
    """One device, or several that each hold the whole state."""

    sharding: Sharding

    @classmethod
    def default(cls) -> Self:
        device = jax.default_device.value
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
        return cls(_on_one_device(device))

    @classmethod
    def of(cls, array: jax.Array) -> Self:
        sharding = array.sharding
        if len(sharding.device_set) == 1:
            return cls(_on_one_device(*sharding.device_set))
        if isinstance(sharding, NamedSharding):
            return cls(NamedSharding(sharding.mesh, PartitionSpec()))
        devices = np.array([shard.device for shard in array.global_shards])
        return cls(NamedSharding(Mesh(devices, "devices"), PartitionSpec()))

    @classmethod
    def widest(cls, arrays: Iterable[Any]) -> Self | None:
        """That of the first JAX array on the most devices, if there is one."""
        on_device = [array for array in arrays if isinstance(array, jax.Array)]
        return cls.of(max(on_device, key=lambda x: x.sharding.num_devices)) if on_device else None

    @property
    def is_cpu(self) -> bool:
        devices: set[Any] = self.sharding.device_set
        return all(device.platform == "cpu" for device in devices)

    @property
    def is_shared(self) -> bool:
        """Whether other processes hold the same state."""
        return not self.sharding.is_fully_addressable

    def holds(self, array: jax.Array) -> bool:
        """Whether the array is on these devices, and in their order, as `jit` requires."""
        return _in_order(Placement.of(array).sharding) == _in_order(self.sharding)

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.sharding)

    def copy_of(self, array: NDArray[Any]) -> jax.Array:
        """A host array that every process has, in memory of its own on each device."""
        return jax.make_array_from_callback(array.shape, self.sharding, lambda _: np.array(array))

    def compile(self, function: Callable[..., Any]) -> Any:
        """`function` as a program that leaves its results here, and consumes its first argument."""
        return jax.jit(
            function,
            donate_argnums=() if self.is_cpu and _DONATING_WAITS else 0,
            out_shardings=self.sharding,
            compiler_options=_CPU_OPTIONS if self.is_cpu else None,
        )


def _in_order(sharding: Sharding) -> list[Any]:
    mesh: Any = getattr(sharding, "mesh", None)
    return list(sharding.device_set if mesh is None else mesh.devices.flat)


def in_one_place(*trees: Any) -> Any:
    """The trees with their JAX arrays on the same devices: the most, or else the first ones."""
    leaves = jax.tree.leaves(trees)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return trees
    placement = Placement.widest(x for x in leaves if getattr(x, "committed", False))

    def moved(x: Any) -> Any:
        is_committed = getattr(x, "committed", False)
        return placement.put(x) if placement and is_committed and not placement.holds(x) else x

    return jax.tree.map(moved, trees)


def outside_any_mesh(function: Callable[..., T], *operands: Any) -> T:
    """Call a placement's program, which a mesh set by the caller would tie to other devices."""
    if jax.sharding.get_abstract_mesh().empty:
        return function(*operands)
    with jax.set_mesh(_NO_MESH):
        return function(*operands)


def partitioned_by_compiler(function: Callable[..., T], *operands: Any) -> T:
    """Call a traced function that says nothing of sharding, which explicit mesh axes would need.

    Its results are replicated.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    automatic = jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
    )
    with jax.sharding.use_abstract_mesh(mesh):
        result: T = automatic(*operands)
    return result
