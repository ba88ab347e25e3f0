"""The compiled programs behind `update`, `accumulate`, `reset_local` and `merge_state`.

No program donates the state that it is given. Until its result has been stored, that state is the
only record of the epoch, and an interrupt can come at any moment.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._engine import chunks, clusters, heads, state
from metrix._engine.placement import MAX_SHAPES, Placement, Program, partitioned_by_compiler
from metrix._engine.state import MetricSpec, Packed, State
from metrix._kernels import limbs
from metrix._util.typing import AnyArray, PyTree
from metrix.accumulators._weights import finish
from metrix.inputs._filter import RowFilter, filter_rows
from metrix.inputs._layout import Arrays
from metrix.inputs._linear_head import is_head

# For each field of `Arrays`, its position among the inputs of a call, or None.
Positions: TypeAlias = tuple[int | None, ...]
IN_ORDER: Positions = tuple(range(len(Arrays._fields)))

# Without donation, merging copies the state, which is slow on a CPU if the state is large. So
# batches' summaries that are much smaller than it are kept, and this many are merged at once.
SUMMARIES_PER_MERGE = 64
_MIN_SLOW_COPY_BYTES = 2**18
# Most host batches are cut or padded to a few shapes. Those that cannot be seldom come again.
_MAX_HOST_SHAPES = 64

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
    readers: Sequence[Reader], batches: Sequence[Arrays], is_on_cpu: bool | None = None
) -> list[State]:
    """What each metric makes of its batch."""
    found = filter_rows([reader.row_filter for reader in readers], batches, is_on_cpu)
    each = zip(readers, found, strict=True)
    unfinished = [(reader.spec.summarize(rows), tally) for reader, (rows, tally) in each]
    return [State(*summary) for summary in finish(unfinished)]


def _batches(readers: Sequence[Reader], inputs: Sequence[AnyArray]) -> list[Arrays]:
    inputs = jax.tree.map(_as_given, inputs)
    return [reader.batch(inputs) for reader in readers]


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


def _absorb(
    readers: Sequence[Reader],
    is_on_cpu: bool | None,
    states: Sequence[Packed],
    batches: Sequence[Arrays],
    may_defer: bool = False,
) -> list[PyTree]:
    """Each state with its batch in it, or if that may be deferred, the batch's summary."""
    by_head: dict[int | None, list[int]] = {}
    for index, batch in enumerate(batches):
        by_head.setdefault(id(batch.preds) if is_head(batch.preds) else None, []).append(index)
    results: dict[int, Packed | State] = {}
    for head, indices in by_head.items():
        own, given = [readers[i] for i in indices], [batches[i] for i in indices]
        held = [states[i] for i in indices]
        if head is not None:
            if any(reader.spec.grows for reader in own):
                raise ValueError("a metric that keeps its rows takes logits, and no LinearHead")
            layouts = [r.row_filter.layout(batch) for r, batch in zip(own, given, strict=True)]
            step = functools.partial(_absorb, [r._replace(is_flat=True) for r in own], is_on_cpu)
            results.update(zip(indices, heads.fold(step, held, given, layouts), strict=True))
            continue
        for index, summary in zip(indices, summarize(own, given, is_on_cpu), strict=True):
            spec, packed = readers[index].spec, states[index]
            is_deferred = spec.grows or (may_defer and _is_worth_deferring(spec, summary))
            results[index] = (
                summary if is_deferred else _merged([spec], [packed], packed.sums, [summary])
            )
    return [results[index] for index in range(len(readers))]


@_cached
def accumulate(readers: tuple[Reader, ...]) -> Program:
    """Adds a batch to joined states. It can be called inside any JAX transformation."""
    specs = [reader.spec for reader in readers]

    def step(joined: Packed, inputs: Sequence[AnyArray]) -> Packed:
        numbered = {r.positions[5] for r in readers if r.row_filter.reads_clusters}
        inputs = [
            clusters.continued(x, joined.sums) if at in numbered else x
            for at, x in enumerate(inputs)
        ]
        states, batches = state.split(specs, joined), _batches(readers, inputs)
        if any(map(is_head, inputs)):
            return state.join(_absorb(readers, None, states, batches))
        return _merged(specs, states, joined.sums, summarize(readers, batches))

    def metrix_accumulate(joined: Packed, inputs: Sequence[AnyArray]) -> Packed:
        return partitioned_by_compiler(step, joined, inputs)

    return Program(metrix_accumulate, MAX_SHAPES)


@_cached
def update(readers: tuple[Reader, ...], placement: Placement) -> Program:
    """From each metric's window and a batch, to its new window or a summary to merge later."""
    absorb = functools.partial(_absorb, readers, placement.is_cpu)
    has_one_batch = len({reader.positions for reader in readers}) == 1
    may_loop = has_one_batch and not any(reader.spec.grows for reader in readers)

    def one_chunk(windows: list[PyTree], chunk: Arrays) -> list[PyTree]:
        return absorb(windows, [chunk] * len(readers))

    def step(windows: list[Packed], inputs: Sequence[AnyArray]) -> list[PyTree]:
        batches = _batches(readers, inputs)
        if placement.is_one_cpu and may_loop and not is_head(batches[0].preds):
            layouts = [reader.row_filter.layout(batches[0]) for reader in readers]
            if chunks.is_worthwhile(batches[0], layouts):
                return chunks.fold(one_chunk, windows, batches[0], layouts[0])
        return absorb(windows, batches, may_defer=placement.is_cpu)

    def metrix_update(windows: list[Packed], inputs: Sequence[AnyArray]) -> list[PyTree]:
        return partitioned_by_compiler(step, windows, inputs)

    return placement.compile(metrix_update, _MAX_HOST_SHAPES if readers[0].is_flat else MAX_SHAPES)


def _is_worth_deferring(spec: MetricSpec, summary: State) -> bool:
    return spec.num_bytes >= max(_MIN_SLOW_COPY_BYTES, 16 * state.num_bytes(summary))


@_cached
def merge_summaries(spec: MetricSpec, placement: Placement) -> Program:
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
def merge(form: state.Form, placement: Placement) -> Program:
    return placement.compile(functools.partial(state.merge, form))
