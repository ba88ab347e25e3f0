"""Where a batch is reduced and its state is kept."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from metrix._engine import forks
from metrix._util.typing import AnyArray, HostArray, PyTree

T = TypeVar("T")

MAX_SHAPES = 512
_NO_MESH = Mesh(np.empty((), object), ())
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
        return cls.on(device)

    @classmethod
    def on(cls, device: object) -> Self:
        return cls(jax.sharding.make_single_device_sharding(device))

    @classmethod
    def of(cls, array: jax.Array) -> Self:
        sharding = array.sharding
        if len(sharding.device_set) == 1:
            return cls(jax.sharding.make_single_device_sharding(*sharding.device_set))
        if isinstance(sharding, NamedSharding):
            return cls(NamedSharding(sharding.mesh, PartitionSpec()))
        devices = np.array([shard.device for shard in array.global_shards])
        return cls(NamedSharding(Mesh(devices, "devices"), PartitionSpec()))

    @classmethod
    def widest(cls, arrays: Iterable[AnyArray]) -> Self | None:
        """That of the first JAX array on the most devices, if there is one."""
        on_device = [array for array in arrays if isinstance(array, jax.Array)]
        return cls.of(max(on_device, key=lambda x: x.sharding.num_devices)) if on_device else None

    @property
    def is_cpu(self) -> bool:
        devices: set[Any] = self.sharding.device_set
        return all(device.platform == "cpu" for device in devices)

    @property
    def is_one_cpu(self) -> bool:
        return self.is_cpu and self.sharding.num_devices == 1

    @property
    def is_shared(self) -> bool:
        """Whether other processes hold the same state."""
        return not self.sharding.is_fully_addressable

    def holds(self, array: jax.Array) -> bool:
        """Whether the array is in these devices' own memory, and in their order, as `jit` needs."""
        own = Placement.of(array).sharding
        is_in_order = _in_order(own) == _in_order(self.sharding)
        return is_in_order and array.sharding.memory_kind == own.memory_kind

    def put(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.sharding.with_memory_kind("device"))

    def copy_of(self, array: HostArray) -> jax.Array:
        """A host array that every process has, in memory of its own on each device."""
        return call(
            jax.make_array_from_callback, array.shape, self.sharding, lambda _: array.copy()
        )

    def compile(self, function: Callable[..., PyTree], max_shapes: int = MAX_SHAPES) -> "Program":
        """`function` as a program that leaves its results here. Run it through `call`."""
        options = _CPU_OPTIONS if self.is_cpu else None
        return Program(function, max_shapes, out_shardings=self.sharding, compiler_options=options)


class Program:
    """A jitted function that starts anew once it has been compiled for too many shapes.

    Each compilation takes megabytes and dozens of memory maps, and a process that runs out of
    those crashes.
    """

    def __init__(self, function: Callable[..., PyTree], max_shapes: int, **options: Any) -> None:
        traces: list[None] = []

        @functools.wraps(function)
        def counted(*operands: PyTree) -> PyTree:
            traces.append(None)
            return function(*operands)

        self._traces, self._max_shapes = traces, max_shapes
        self._jitted: Any = jax.jit(counted, **options)
        self.trace, self.lower = self._jitted.trace, self._jitted.lower

    def __call__(self, *operands: PyTree) -> PyTree:
        if len(self._traces) > self._max_shapes:
            self._jitted.clear_cache()
            self._traces.clear()
        return self._jitted(*operands)


def _in_order(sharding: Sharding) -> list[Any]:
    mesh: Any = getattr(sharding, "mesh", None)
    return list(sharding.device_set if mesh is None else mesh.devices.flat)


def in_one_place(*trees: PyTree) -> PyTree:
    """The trees with their JAX arrays on the same devices: the most, or else the first ones."""
    leaves = jax.tree.leaves(trees)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return trees
    placement = Placement.widest(x for x in leaves if getattr(x, "committed", False))

    def moved(x: AnyArray) -> AnyArray:
        is_committed = getattr(x, "committed", False)
        return placement.put(x) if placement and is_committed and not placement.holds(x) else x

    return jax.tree.map(moved, trees)


def call(function: Callable[..., T], *operands: PyTree) -> T:
    """Call one of metrix's own programs, apart from the settings that the caller made for theirs.

    A mesh would tie it to other devices.
    """
    if jax.sharding.get_abstract_mesh().empty:
        return undebugged(function, *operands)
    with jax.set_mesh(_NO_MESH):
        return undebugged(function, *operands)


def undebugged(function: Callable[..., T], *operands: PyTree) -> T:
    """Call metrix's own JAX code, with the modes for debugging the caller's turned off.

    A state may rightly hold infinities and NaN, and host arrays must be free to move to the device.
    """
    forks.check()
    with jax.transfer_guard_host_to_device("allow"):
        if not (jax.debug_nans.value or jax.debug_infs.value):
            return function(*operands)
        with jax.debug_nans(False), jax.debug_infs(False):
            return function(*operands)


def partitioned_by_compiler(function: Callable[..., T], *operands: PyTree, like: Any = None) -> T:
    """Call a traced function that says nothing of sharding, which explicit mesh axes would need.

    Its results are replicated, unless they are to be sharded `like` another traced array.
    """
    arrays = (leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array))
    shardings = like, *(jax.typeof(array).sharding for array in arrays)
    mesh = next((each.mesh for each in shardings if each and each.mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    automatic = jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=like.spec if like else PartitionSpec()
    )
    with jax.sharding.use_abstract_mesh(mesh):
        result: T = automatic(*operands)
    return result


def varying_as(tree: T, others: PyTree) -> T:
    """The same values, typed as differing between devices wherever `others` do.

    Inside `shard_map`, a `scan` needs its carry to have that type from the start. Unlike `pcast`,
    a choice by those values also takes a tree that already has it.
    """
    flag = jnp.any(jnp.stack([jnp.ravel(x)[0] == 0 for x in jax.tree.leaves(others)]))
    varying: T = jax.tree.map(lambda x: jnp.where(flag, x, x), tree)
    return varying
