"""Takes host batches to the device: flattened, then buffered or reduced in a few fixed sizes."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from metrix._engine import host_memory, programs
from metrix._engine.padding import padded_size
from metrix._engine.placement import Placement
from metrix._engine.programs import Reader
from metrix._engine.row_buffer import Columns, RowBuffer
from metrix._engine.store import StateStore, Transaction, reduce_batch
from metrix._kernels.window import Window
from metrix._util.typing import AnyArray, DType, HostArray, Shape
from metrix.inputs._layout import Arrays, Layout, flatten

# A stream mostly has one batch size and a shorter last one. Those get programs of their own, and
# so do the first class counts or picture sizes.
# Any others are cut or padded to fit a few more programs.
_OWN_PROGRAMS = 2
_MAX_BUFFERS = 64
# Below this, copying the scores costs less than waiting for them to be read in place.
_MIN_IN_PLACE_BYTES = 1_500_000


class HostCache:
    """The buffers and the batch sizes that the host routes of one dispatcher share."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, RowBuffer] = {}
        self._seen: dict[Hashable, set[Hashable]] = {}

    def buffer(self, stores: Sequence[StateStore], columns: Columns, mask: Shape) -> RowBuffer:
        key = tuple(stores), jax.default_device.value, columns, mask
        if key not in self._buffers:
            if len(self._buffers) >= _MAX_BUFFERS:
                self._buffers.clear()  # The stores keep hold of any that have rows.
            self._buffers[key] = RowBuffer(stores, columns, mask)
        return self._buffers[key]

    def gets_own_program(self, what: Hashable, size: Hashable) -> bool:
        seen = self._seen.setdefault(what, set())
        if len(seen) < _OWN_PROGRAMS:
            seen.add(size)
        return size in seen


class HostRoute:
    """Takes host batches shaped like `example` to metrics that read them in the same layout."""

    def __init__(
        self,
        cache: HostCache,
        stores: Sequence[StateStore],
        reader: Reader,
        layout: Layout,
        example: Sequence[HostArray],
    ) -> None:
        self._cache, self._reader, self._layout = cache, reader, layout
        self._rows, batch = layout.num_rows, reader.batch(example)
        self._is_grouped = any(store.spec.row_filter.num_groups for store in stores)
        self._padded_sizes: dict[int, int] = {}
        axes, *others = {store.spec.row_filter.inputs.padded_axes for store in stores}
        if layout.pred_axes and axes and not others:
            sizes = tuple(batch.preds.shape[layout.pred_axes[axis - 1]] for axis in axes)
            if not cache.gets_own_program(("widths", reader.positions), sizes):
                self._padded_sizes = dict(zip(axes, map(padded_size, sizes), strict=True))

        flat = self._flatten(batch)
        columns = tuple(
            (name, x.shape[1:], np.dtype(bool) if name == "mask" else x.dtype)
            for name, x in flat._asdict().items()
            if x is not None
        )
        whole_axes = tuple(layout.rows[axis] for axis in layout.mask_axes)
        mask_shape = flat.preds.shape[1:] if layout.items else whole_axes
        self._buffer = cache.buffer(stores, columns, mask_shape)
        fits = self._rows <= self._buffer.capacity
        self._is_small = fits and flat.preds.nbytes < _MIN_IN_PLACE_BYTES
        self._places = [place for place, x in enumerate(flat) if x is not None]
        self.add: Callable[[Sequence[HostArray], Transaction], None] = self._flatten_and_add
        # The commonest batches are small and flat already, and go straight into the buffer.
        if self._is_small and layout.rows_come_first and all(map(_is_as_flat, batch, flat)):
            places = [cast(int, reader.positions[place]) for place in self._places]
            self.add = functools.partial(self._buffer.add, self._rows, places)

    def _flatten_and_add(self, inputs: Sequence[HostArray], changes: Transaction) -> None:
        batch = self._flatten(self._reader.batch(inputs))
        if self._is_small:
            self._buffer.add(self._rows, self._places, batch, changes)
        elif self._buffer.on_numpy.affords(self._rows):
            self._buffer.on_numpy.add(batch, changes)
        else:
            self._reduce(batch, changes)

    def _flatten(self, batch: Arrays) -> Arrays:
        flat, sizes = _flattened(batch, self._layout, self._is_grouped), self._padded_sizes
        return _padded(flat, sizes, are_scores=self._layout.scores) if sizes else flat

    def _add(self, batch: Arrays, start: int, stop: int, changes: Transaction) -> None:
        for first in range(start, stop, self._buffer.capacity):
            last = min(stop, first + self._buffer.capacity)
            self._buffer.add(last - first, self._places, _rows(batch, first, last), changes)

    def _reduce(self, batch: Arrays, changes: Transaction) -> None:
        preds = batch.preds
        is_read_in_place = (
            self._buffer.placement.is_cpu
            and self._layout.scores
            and preds.ndim == 2
            and not host_memory.would_narrow(preds.dtype)
            and len(preds) > 2
            and preds.nbytes >= max(_MIN_IN_PLACE_BYTES, len(preds) * host_memory.ALIGNMENT)
        )
        if is_read_in_place:
            batch = batch._replace(preds=np.ascontiguousarray(preds))
        # An aligned view reaches into the rows on either side, so the outermost ones are buffered.
        done = margin = int(is_read_in_place)
        self._add(batch, 0, margin, changes)
        for size in self._sizes(self._rows - 2 * margin):
            part = _rows(batch, done, done + size)
            if is_read_in_place:
                scores = host_memory.window(batch.preds, done, done + size)
                self._reduce_in_place(_owned(part._replace(preds=None)), scores, changes)
            else:
                self._buffer.reduce(_owned(part), changes)
            done += size
        self._add(batch, done, self._rows, changes)

    def _reduce_in_place(self, batch: Arrays, scores: Window, changes: Transaction) -> None:
        """The caller may overwrite the scores once `update` returns, so this waits for the result.
        If that would mean waiting for the caller's own JAX code too, it copies them instead.
        """
        earlier = [each.follows_caller for each in self._buffer.targets]
        if all(result is None or result.is_ready() for result in earlier):
            self._buffer.reduce(batch._replace(preds=scores), changes).block_until_ready()
        else:
            scores = jax.tree.map(host_memory.aligned_copy, scores)
            self._buffer.reduce(batch._replace(preds=scores), changes)

    def _sizes(self, rows: int) -> Iterator[int]:
        if self._cache.gets_own_program(("rows", self._reader.positions), rows):
            yield rows
            return
        sizes = [self._buffer.capacity]
        while sizes[-1] * 4 <= rows:
            sizes.append(sizes[-1] * 4)
        for size in reversed(sizes):
            count, rows = divmod(rows, size)
            yield from [size] * count


def head_route(
    cache: HostCache,
    stores: Sequence[StateStore],
    reader: Reader,
    layout: Layout,
    placement: Placement,
) -> Callable[[Sequence[AnyArray], Transaction], None]:
    """The route of a `LinearHead` whose hidden states lie on the host. Its rows are padded."""
    program = programs.update(tuple(Reader(s.spec, is_flat=True) for s in stores), placement)
    targets, rows = [store.on(placement) for store in stores], layout.num_rows
    size = rows if cache.gets_own_program(("rows", reader.positions), rows) else padded_size(rows)
    is_grouped = any(store.spec.row_filter.num_groups for store in stores)

    def add(inputs: Sequence[AnyArray], changes: Transaction) -> None:
        batch = reader.batch(inputs)
        (hidden, *weights), structure = jax.tree.flatten(batch.preds)
        mask = np.ones((), bool) if batch.mask is None else batch.mask
        flat = _flattened(batch._replace(preds=hidden, mask=mask), layout, is_grouped)
        flat = jax.tree.map(lambda x: np.pad(x, [(0, size - rows)] + [(0, 0)] * (x.ndim - 1)), flat)
        head = jax.tree.unflatten(structure, [flat.preds, *placement.put(weights)])
        reduce_batch(
            program, targets, _owned(flat._replace(preds=None))._replace(preds=head), changes
        )

    return add


def _flattened(batch: Arrays, layout: Layout, is_grouped: bool) -> Arrays:
    preds = flatten(batch.preds, layout.pred_axes)
    labels = None if layout.label_axes is None else flatten(batch.labels, layout.label_axes)
    mask = None if batch.mask is None else layout.spread_mask(batch.mask)
    extras = batch.weight, batch.group if is_grouped else None, batch.cluster
    return Arrays(labels, preds, mask, *(x if x is None else layout.spread(x) for x in extras))


def _is_as_flat(given: HostArray | None, flat: HostArray | None) -> bool:
    """Whether assigning `given` to rows of the buffer has the effect of assigning `flat`."""
    return flat is None or (
        given is not None and given.dtype == flat.dtype and given.shape in (flat.shape, ())
    )


def _rows(batch: Arrays, start: int, stop: int) -> Arrays:
    return Arrays(*(None if column is None else column[start:stop] for column in batch))


def _owned(batch: Arrays) -> Arrays:
    mask = host_memory.owned(batch.mask, np.dtype(bool))
    return Arrays(*map(host_memory.owned, batch._replace(mask=None)))._replace(mask=mask)


def _padded(batch: Arrays, sizes: dict[int, int], *, are_scores: bool) -> Arrays:
    """A flat batch with these sizes on these axes. Padding never beats a score."""
    given = batch.preds.shape

    def pad(x: HostArray, value: float = 0) -> HostArray:
        if np.shape(x) != given:
            return x
        wider = np.full([sizes.get(axis, size) for axis, size in enumerate(given)], value, x.dtype)
        wider[tuple(map(slice, given))] = x
        return wider

    return batch._replace(
        labels=pad(batch.labels),
        mask=pad(batch.mask),
        preds=pad(batch.preds, _lowest(batch.preds.dtype) if are_scores else 0),
        width=np.full((given[0], len(sizes)), [given[axis] for axis in sizes], np.int32),
    )


def _lowest(dtype: DType) -> float:
    if jnp.issubdtype(dtype, jnp.floating):
        # Some 8-bit floats have no infinity, and would turn it into NaN.
        return -np.inf if np.isinf(dtype.type(np.inf)) else float(jnp.finfo(dtype).min)
    return 0 if dtype.kind == "b" else np.iinfo(dtype).min
