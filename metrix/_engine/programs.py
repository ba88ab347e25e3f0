"""The compiled programs behind `update`, `accumulate`, `reset_local` and `merge_state`.

No program donates the state that it is given. Until its result has been stored, that state is the
only record of the epoch, and an interrupt can come at any moment.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._engine import chunks, state
from metrix._engine.placement import Placement, partitioned_by_compiler
from metrix._engine.state import MetricSpec, Packed, State
from metrix._kernels import limbs
from metrix._util.typing import AnyArray, PyTree
from metrix.accumulators._weights import finish
from metrix.inputs._filter import RowFilter, filter_rows
from metrix.inputs._layout import Arrays

# For each field of `Arrays`, its position among the inputs of a call, or None.
Positions: TypeAlias = tuple[int | None, ...]
IN_ORDER: Positions = tuple(range(len(Arrays._fields)))

# Without donation, merging copies the state, which is slow on a CPU if the state is large. So
# batches' summaries that are much smaller than it are kept, and this many are merged at once.
SUMMARIES_PER_MERGE = 64
_MIN_SLOW_COPY_BYTES = 2**18

_cached = functools.lru_cache(maxsize=256)


class Reader(NamedTuple):
    """A metric, and where its batch lies among the inputs of a call."""

    spec: MetricSpec
    positions: Positions = IN_ORDER
    is_flat: bool = False

    @property
    def row_filter(self) -> RowFilter:
        return self.spec.row_filter.flat() if self.is_flat else self.spec.row_filter

    def batch(self, inputs: Sequence[AnyArray]) -> Arrays:
        return Arrays(*(None if at is None else inputs[at] for at in self.positions))


def summarize(
    readers: Sequence[Reader],
    states: Sequence[Packed],
    inputs: Sequence[AnyArray],
    is_on_cpu: bool | None = None,
) -> list[State]:
    """What each metric makes of its batch."""
    inputs = jax.tree.map(_as_given, inputs)
    batches = [reader.batch(inputs) for reader in readers]
    found = filter_rows([reader.row_filter for reader in readers], batches, is_on_cpu)
    each = zip(readers, states, found, strict=True)
    unfinished = [(r.spec.summarize(packed, rows), tally) for r, packed, (rows, tally) in each]
    return [State(*summary) for summary in finish(unfinished, is_on_cpu)]


def _as_given(x: Array) -> Array:
    """Inside the caller's `jit`, the compiler may compute an input anew for each read of it, and
    round it differently each time. The barrier makes all reads see the same numbers.
    """
    x = lax.stop_gradient(x)
    return lax.optimization_barrier(x) if jnp.issubdtype(x.dtype, jnp.floating) and x.ndim else x


def _merged(
    specs: Sequence[MetricSpec], states: Sequence[Packed], sums: Array, summaries: Sequence[State]
) -> Packed:
    """The joined states with the summaries in them. One addition serves all of their `sums`."""
    joined = state.join(list(map(MetricSpec.prepare_merge, specs, states, summaries)))
    return joined._replace(sums=limbs.add(sums, joined.sums))


@_cached
def accumulate(readers: tuple[Reader, ...]) -> Callable[[Packed, Sequence[AnyArray]], Packed]:
    """Adds a batch to joined states. It can be called inside any JAX transformation."""
    specs = [reader.spec for reader in readers]

    def step(joined: Packed, inputs: Sequence[AnyArray]) -> Packed:
        states = state.split(specs, joined)
        return _merged(specs, states, joined.sums, summarize(readers, states, inputs))

    def metrix_accumulate(joined: Packed, inputs: Sequence[AnyArray]) -> Packed:
        return partitioned_by_compiler(step, joined, inputs)

    return jax.jit(metrix_accumulate)


@_cached
def update(readers: tuple[Reader, ...], placement: Placement) -> jax.stages.Wrapped:
    """From each metric's window and a batch, to its new window or a summary to merge later."""

    def step(
        readers: Sequence[Reader],
        windows: list[Packed],
        inputs: Sequence[AnyArray],
        may_defer: bool = False,
    ) -> PyTree:
        results: list[Packed | State] = []
        summaries = summarize(readers, windows, inputs, placement.is_cpu)
        for reader, window, summary in zip(readers, windows, summaries, strict=True):
            is_deferred = may_defer and _is_worth_deferring(reader.spec, summary)
            results.append(
                summary if is_deferred else _merged([reader.spec], [window], window.sums, [summary])
            )
        return results

    def metrix_update(windows: list[Packed], inputs: Sequence[AnyArray]) -> PyTree:
        if placement.is_one_cpu and len({reader.positions for reader in readers}) == 1:
            batch = readers[0].batch(inputs)
            layouts = [reader.row_filter.layout(batch) for reader in readers]
            if chunks.is_worthwhile(batch, layouts):
                in_order = [reader._replace(positions=IN_ORDER) for reader in readers]
                return chunks.fold(functools.partial(step, in_order), windows, batch, layouts[0])
        whole = functools.partial(step, readers, may_defer=placement.is_cpu)
        return partitioned_by_compiler(whole, windows, inputs)

    return placement.compile(metrix_update)


def _is_worth_deferring(spec: MetricSpec, summary: State) -> bool:
    return spec.num_bytes >= max(_MIN_SLOW_COPY_BYTES, 16 * state.num_bytes(summary))


@_cached
def merge_summaries(spec: MetricSpec, placement: Placement) -> jax.stages.Wrapped:
    """Merges the first `count` of `SUMMARIES_PER_MERGE` summaries of one shape into a window."""

    def metrix_merge_summaries(window: Packed, summaries: Sequence[State], count: Array) -> Packed:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *summaries)

        def one(index: Array, window: Packed) -> Packed:
            summary = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), stacked)
            return _merged([spec], [window], window.sums, [summary])

        merged: Packed = lax.fori_loop(np.int32(0), count, one, window)
        return merged

    return placement.compile(metrix_merge_summaries)


@_cached
def close(specs: tuple[MetricSpec, ...], placement: Placement) -> jax.stages.Wrapped:
    """From each window and the closed windows before it, to an empty window and their merger."""

    def one(spec: MetricSpec, window: Packed, closed: Packed) -> tuple[Packed, Packed]:
        closed = state.merge(spec, closed, window)
        fresh = State(spec.metric._next_window(spec.unpack(closed).totals), spec.empty.tally)
        return jax.tree.map(_broadcast, spec.pack(fresh)), closed

    def metrix_close(windows: list[Packed], closed: list[Packed]) -> list[tuple[Packed, Packed]]:
        return list(map(one, specs, windows, closed))

    return placement.compile(metrix_close)


@_cached
def merge(spec: MetricSpec, placement: Placement) -> jax.stages.Wrapped:
    return placement.compile(functools.partial(state.merge, spec))


def _broadcast(leaf: AnyArray) -> Array:
    """As a broadcast, a large empty state is not held among the program's constants."""
    is_uniform = isinstance(leaf, np.ndarray) and leaf.size and not any(leaf.strides)
    return jnp.full(leaf.shape, leaf.flat[0]) if is_uniform else jnp.asarray(leaf)
