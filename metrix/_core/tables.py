"""The way of host batches: flattened to rows, then staged, or reduced in a few fixed sizes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core import host
from metrix._core.ledger import Ledger
from metrix._core.placement import Placement
from metrix._core.stage import MASK, Columns, Stage
from metrix.inputs._layout import Arrays, Layout, flatten

# A stream mostly has one batch size and a shorter last one. Those get programs of their own, and
# so do the first class counts; any others are cut or padded to fit a few more.
_OWN_PROGRAMS = 2
_MAX_STAGES = 16
# Below this, copying the scores costs less than waiting for them to be read in place.
_MIN_IN_PLACE_BYTES = 1_500_000


class Tables:
    """What the routes of one feed remember together."""

    def __init__(self) -> None:
        self._stages: dict[Any, Stage] = {}
        self._seen: dict[Any, set[int]] = {}

    def stage(self, ledgers: tuple[Ledger, ...], placement: Placement, columns: Columns) -> Stage:
        key = ledgers, placement, columns
        if key not in self._stages:
            if len(self._stages) >= _MAX_STAGES:
                self._stages.clear()  # Ledgers keep hold of any that have rows.
            self._stages[key] = Stage(ledgers, placement, columns)
        return self._stages[key]

    def gets_own_program(self, what: str, size: int) -> bool:
        seen = self._seen.setdefault(what, set())
        if len(seen) < _OWN_PROGRAMS:
            seen.add(size)
        return size in seen


class TableRoute:
    """Takes host batches of one signature to the ledgers that lay them out alike."""

    def __init__(
        self, tables: Tables, ledgers: Sequence[Ledger], layout: Layout, example: Arrays
    ) -> None:
        self._layout, self._rows, self._tables = layout, layout.num_rows, tables
        self._is_grouped = any(ledger.recipe.gate.num_groups for ledger in ledgers)
        self._pred_type = example.preds.dtype
        if layout.scores:
            self._pred_type = host.score_type(self._pred_type)
        self._padded_width = None
        can_pad = all(ledger.recipe.gate.inputs._takes_padding for ledger in ledgers)
        if can_pad and layout.pred_axes:
            width = example.preds.shape[layout.pred_axes[0]]
            if not tables.gets_own_program("classes", width):
                self._padded_width = 16 << (max(width - 1, 15) // 16).bit_length()

        table = self._flatten(example)
        self._is_table = layout.rows_come_first and all(map(_alike, example, table))
        within_row = tuple(layout.rows[axis] for axis in layout.mask_axes)
        columns = [None if x is None else (x.shape[1:], x.dtype) for x in table]
        columns[MASK] = within_row, np.dtype(bool)
        self._stage = tables.stage(tuple(ledgers), Placement.default(), tuple(columns))
        self.is_staged = self._rows <= self._stage.capacity

    def shortest(self) -> Callable[[Sequence[Any]], None]:
        """This route, or a quicker way to the same end."""
        is_plain = self._is_table and self.is_staged
        return functools.partial(self._stage.add, self._rows) if is_plain else self

    def __call__(self, batch: Sequence[Any]) -> None:
        if not self._is_table:
            batch = self._flatten(Arrays(*batch))
        if self.is_staged:
            self._stage.add(self._rows, batch)
        else:
            self._reduce(Arrays(*batch))

    def _flatten(self, batch: Arrays) -> Arrays:
        layout, preds = self._layout, batch.preds
        preds = flatten(preds, layout.pred_axes, np)
        if preds.dtype != self._pred_type:
            preds = host.aligned_copy(preds, self._pred_type)
        labels = None if layout.label_axes is None else flatten(batch.labels, layout.label_axes, np)
        extras = batch.mask, batch.weight, batch.group if self._is_grouped else None
        table = Arrays(
            labels, preds, *(None if x is None else layout.spread(x, np) for x in extras)
        )
        return table if self._padded_width is None else _padded(table, self._padded_width)

    def _reduce(self, table: Arrays) -> None:
        stage, preds = self._stage, table.preds
        in_place = (
            stage.placement.is_cpu
            and self._layout.scores
            and preds.ndim == 2
            and len(preds) > 2
            and preds.nbytes >= max(_MIN_IN_PLACE_BYTES, len(preds) * host.ALIGNMENT)
        )
        if not in_place and self._tables.gets_own_program("rows", self._rows):
            stage.dispatch(host.owned(table, scores=False))
            return
        if in_place:
            table = table._replace(preds=np.ascontiguousarray(preds))
        done = margin = int(in_place)
        self._add(table, 0, margin)
        for size in self._sizes(self._rows - 2 * margin):
            part = _rows(table, done, done + size)
            if in_place:
                self._reduce_in_place(part, host.window(table.preds, done, done + size))
            else:
                stage.dispatch(host.owned(part, scores=False))
            done += size
        self._add(table, done, self._rows)

    def _reduce_in_place(self, part: Arrays, window: Any) -> None:
        stage, part = self._stage, host.owned(part._replace(preds=None), scores=False)
        lanes = [ledger.lane(stage.placement) for ledger in stage.ledgers]
        for lane in lanes:
            lane.follows_caller = lane.follows_caller and not lane.window[0].is_ready()
        if any(lane.follows_caller for lane in lanes):
            stage.dispatch(part._replace(preds=jax.tree.map(_copied, window)))
        else:
            # The caller may overwrite the scores as soon as `update` returns.
            stage.dispatch(part._replace(preds=window))[0].window[0].block_until_ready()

    def _sizes(self, rows: int) -> Iterator[int]:
        if self._tables.gets_own_program("rows", rows):
            yield rows
            return
        sizes = [4 * self._stage.capacity]
        while sizes[-1] * 4 <= rows:
            sizes.append(sizes[-1] * 4)
        for size in reversed(sizes):
            count, rows = divmod(rows, size)
            yield from [size] * count

    def _add(self, table: Arrays, start: int, stop: int) -> None:
        for first in range(start, stop, self._stage.capacity):
            last = min(stop, first + self._stage.capacity)
            self._stage.add(last - first, _rows(table, first, last))


def _alike(a: Any, b: Any) -> bool:
    return a is b or (a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype))


def _copied(leaf: Any) -> Any:
    return host.aligned_copy(leaf) if np.ndim(leaf) else leaf


def _rows(table: Arrays, start: int, stop: int) -> Arrays:
    return Arrays(*(None if column is None else column[start:stop] for column in table))


def _padded(table: Arrays, width: int) -> Arrays:
    def pad(x: Any, value: Any) -> Any:
        wider = np.full((len(x), width), value, x.dtype)
        wider[:, : x.shape[1]] = x
        return wider

    return table._replace(
        labels=pad(table.labels, 0) if table.labels.ndim == 2 else table.labels,
        preds=pad(table.preds, _lowest(table.preds.dtype)),
        width=np.full(len(table.preds), table.preds.shape[1], np.int32),
    )


def _lowest(dtype: np.dtype[Any]) -> float:
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf
    return 0 if dtype.kind == "b" else np.iinfo(dtype).min
