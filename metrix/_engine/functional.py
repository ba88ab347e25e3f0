"""The state that callers carry through `jit`, and what can be done to it.

It is a plain dict of a list of arrays, which every serializer can store. Its one key describes the
metrics, so that states of different metrics never mix.
"""

import functools
import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metrix._engine import state
from metrix._engine.placement import in_one_place, undebugged, varying_as
from metrix._engine.state import MetricSpec, Packed
from metrix._kernels import limbs
from metrix._util.processes import share_gpus_with_torch
from metrix._util.typing import AnyArray
from metrix.accumulators import Count

PureState: TypeAlias = dict[str, list[AnyArray]]

# Orbax may name a folder after the key.
_MAX_KEY_LENGTH = 160


class StateFormat:
    """The joined states of these metrics, as `init()` gives them. `kinds` describes each."""

    def __init__(self, specs: Sequence[MetricSpec], kinds: Sequence[str]) -> None:
        self._specs, self._key = tuple(specs), ", ".join(kinds)
        if len(self._key) > _MAX_KEY_LENGTH:
            digest = hashlib.sha256(self._key.encode()).hexdigest()[:16]
            self._key = f"{self._key[: _MAX_KEY_LENGTH - 20]}... {digest}"
        self._empty = state.join([spec.pack(spec.empty) for spec in specs])

    def init(self) -> PureState:
        """Inside `shard_map` it is each device's own, so that `scan` can carry it."""
        share_gpus_with_torch()
        empty = undebugged(jax.tree.map, jnp.array, self._empty)
        axes = jax.sharding.get_abstract_mesh().manual_axes
        return self.wrap(varying_as(empty, lax.axis_index(tuple(axes))) if axes else empty)

    def wrap(self, joined: Packed) -> PureState:
        return {self._key: jax.tree.leaves(joined)}

    def unwrap(self, given: object) -> Packed:
        """The arrays of a state, if it is one of these metrics."""
        if not (isinstance(given, Mapping) and list(given) == [self._key]):
            is_state = isinstance(given, Mapping) and len(given) == 1
            found = f"one of {next(iter(given))}" if is_state else type(given).__name__  # type: ignore[call-overload]
            raise TypeError(f"expected a state of {self._key}, as its init() gives; got {found}")
        leaves, (empties, structure) = jax.tree.leaves(given), jax.tree.flatten(self._empty)
        shapes, wanted = list(map(np.shape, leaves)), list(map(np.shape, empties))
        if shapes != wanted:
            raise ValueError(
                f"a state of {self._key} has arrays of shapes {shapes} in place of {wanted}; for "
                "states stacked by vmap, pmap or scan, take one with "
                "jax.tree.map(lambda x: x[i], state)"
            )
        joined: Packed = jax.tree.unflatten(structure, leaves)
        return joined

    def merge(self, a: object, b: object) -> PureState:
        both = self.unwrap(a), self.unwrap(b)
        if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(both)):
            with np.errstate(all="ignore"):
                return self.wrap(_merge(self._specs, *both))
        return self.wrap(_compiled_merge(self._specs, *in_one_place(*both)))

    def all_reduce(self, given: object, axis_name: Hashable) -> PureState:
        """The merger of every device's state, on every device.

        A sum over devices would round. So states are merged in pairs, towards the first device,
        and the only sum is of its result and zeros.
        """
        joined, step = self.unwrap(given), 1
        size, index = lax.axis_size(axis_name), lax.axis_index(axis_name)
        while step < size:
            partners = {to: to + step for to in range(0, size - step, 2 * step)}
            partners |= {b: a for a, b in partners.items()}  # `vmap` takes only whole permutations.
            pairs = [(each, partners.get(each, each)) for each in range(size)]
            merged = _merge(self._specs, joined, lax.ppermute(joined, axis_name, pairs))
            receives = (index % (2 * step) == 0) & (index + step < size)
            joined = jax.tree.map(functools.partial(jnp.where, receives), merged, joined)
            step *= 2
        joined = lax.psum(jax.tree.map(lambda x: jnp.where(index == 0, x, 0), joined), axis_name)
        if _spans_processes(axis_name):
            joined = state.join(list(map(_as_shared, self._specs, self.split(joined))))
        return self.wrap(joined)

    def split(self, joined: Packed) -> list[Packed]:
        """Each metric's own part."""
        return state.split(self._specs, joined)


def _merge(specs: tuple[MetricSpec, ...], a: Packed, b: Packed) -> Packed:
    forms = (spec.form for spec in specs)
    return state.join(list(map(state.merge, forms, state.split(specs, a), state.split(specs, b))))


_compiled_merge = jax.jit(_merge, static_argnums=0)


def _spans_processes(axis_name: Hashable) -> bool:
    """Whether these axes run over more devices than this process has. `vmap`'s run over none."""
    mesh = jax.sharding.get_abstract_mesh()
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    devices = math.prod(mesh.shape[name] for name in names if name in mesh.manual_axes)
    return bool(devices > jax.local_device_count())


def _as_shared(spec: MetricSpec, packed: Packed) -> Packed:
    """`pmap` returns local arrays, so nothing else would tell that all processes are in a state."""
    whole = spec.unpack(packed)
    counts = whole.tally.limbs
    rows = functools.reduce(limbs.add, counts[:-1])
    return spec.pack(whole._replace(tally=Count(counts.at[-1].set(rows))))
