"""Checks a batch and takes it to some metrics, by a route chosen once for each signature."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from metrix._core import host, programs
from metrix._core.convert import as_batches, is_array_list
from metrix._core.ledger import INSIDE_JIT, Ledger, run, share_lock
from metrix._core.placement import Placement, in_one_place
from metrix._core.recipe import Recipe, accumulator
from metrix._core.state import State
from metrix._core.tables import TableRoute, Tables
from metrix.inputs._layout import Arrays, Layout

Route: TypeAlias = Callable[[Sequence[Any]], None]

_x64, _ndarray = jax.enable_x64, np.ndarray  # Even a look-up shows in a small update.

_MAX_ROUTES = 256
# Up to this size, copying a JAX array that is ready in host memory costs less than a dispatch.
_MAX_STAGED_JAX_BYTES = 32 * 1024


class Feed:
    """The way into some ledgers, all of which one compiled call updates."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        share_lock(ledgers)
        self._ledgers = tuple(ledgers)
        self._recipes = tuple(ledger.recipe for ledger in ledgers)
        self._reads_labels = any(recipe.gate.reads_labels for recipe in self._recipes)
        self._reads_groups = any(recipe.gate.num_groups for recipe in self._recipes)
        self._routes: dict[Hashable, Route] = {}
        self._tables = Tables()

    def update(self, labels: Any, preds: Any, mask: Any, weight: Any, group: Any) -> None:
        batch = labels, preds, mask, weight, group
        try:
            route = self._routes[_signature(*batch)]
        except (AttributeError, KeyError):
            self._update_anew(batch)
        else:
            with self._ledgers[0].lock:
                route(batch)

    def _update_anew(self, batch: Sequence[Any]) -> None:
        self.prepare(*batch)()
        needed = self._needed(*batch)
        if any(map(operator.is_not, needed, batch)):
            with contextlib.suppress(AttributeError, KeyError):
                route = self._routes[_signature(*needed)]
                self._remember(_signature(*batch), lambda given: route(self._needed(*given)))

    def prepare(self, *fields: Any) -> Callable[[], None]:
        """Check a batch, or lists of them, and return the function that adds them."""
        batches, is_listed = as_batches(*self._needed(*fields)), is_array_list(fields[1])
        with self._ledgers[0].lock:
            routes = [self._route(batch, is_listed) for batch in batches]

        def commit() -> None:
            with self._ledgers[0].lock:
                for route, batch in zip(routes, batches, strict=True):
                    route(batch)

        return commit

    def accumulate(self, states: Sequence[Any], *fields: Any) -> list[State]:
        """The pure counterpart of `update`."""
        checked = list(map(Recipe.check, self._recipes, states))
        for batch in as_batches(*self._needed(*fields)):
            scores = all(layout.scores for layout in self._layouts(batch))
            _, batch, checked = in_one_place(batch.preds, host.owned(batch, scores=scores), checked)
            checked = accumulator(self._recipes)(checked, batch)
        return checked

    def _needed(self, labels: Any, preds: Any, mask: Any, weight: Any, group: Any) -> Sequence[Any]:
        labels, group = (
            labels if self._reads_labels else None,
            group if self._reads_groups else None,
        )
        return labels, preds, mask, weight, group

    def _layouts(self, batch: Arrays) -> list[Layout]:
        layouts = []
        for recipe in self._recipes:
            try:
                layouts.append(recipe.gate.layout(batch))
            except ValueError as error:
                raise ValueError(f"{recipe.title}: {error}") from None
        return layouts

    def _route(self, batch: Arrays, is_listed: bool) -> Route:
        if any(isinstance(array, jax.core.Tracer) for array in batch):
            raise TypeError(INSIDE_JIT)
        key = (*_signature(*batch[:-1]), "listed") if is_listed else _signature(*batch[:-1])
        return self._routes.get(key) or self._remember(key, self._choose_route(batch, is_listed))

    def _remember(self, key: Hashable, route: Route) -> Route:
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = route
        return route

    def _choose_route(self, batch: Arrays, is_listed: bool) -> Route:
        layouts = self._layouts(batch)
        on_device = [x for x in (batch.preds, *batch) if isinstance(x, jax.Array)]
        placement = Placement.widest(on_device)
        if placement is None:
            return self._host_route(batch, layouts)
        direct = self._device_route(batch, layouts, placement)
        is_small = sum(x.nbytes for x in batch if x is not None) <= _MAX_STAGED_JAX_BYTES
        is_near = placement.is_cpu and placement == Placement.default()
        if is_listed or not (is_small and is_near and all(map(placement.holds, on_device))):
            return direct
        zeros = Arrays(*(None if x is None else np.zeros(x.shape, x.dtype) for x in batch))
        staged = self._host_route(zeros, layouts)
        # NumPy first tries the buffer protocol, which fails slowly for types such as bfloat16.
        readers = [
            (place, np.asarray if x.dtype.kind != "V" else operator.methodcaller("__array__"))
            for place, x in enumerate(batch)
            if isinstance(x, jax.Array)
        ]

        def route(batch: Sequence[Any]) -> None:
            fields = list(batch)
            for place, read in readers:
                if not fields[place].is_ready():
                    return direct(batch)
                fields[place] = read(fields[place])
            return staged(fields)

        return route

    def _host_route(self, batch: Arrays, layouts: Sequence[Layout]) -> Route:
        alike: dict[Layout, list[Ledger]] = {}
        for ledger, layout in zip(self._ledgers, layouts, strict=True):
            alike.setdefault(layout, []).append(ledger)
        routes = [
            TableRoute(self._tables, ledgers, layout, batch)
            for layout, ledgers in alike.items()
            if layout.num_rows
        ]

        def route(batch: Sequence[Any]) -> None:
            for each in routes:
                each(batch)

        return routes[0].shortest() if len(routes) == 1 else route

    def _device_route(
        self, batch: Arrays, layouts: Sequence[Layout], placement: Placement
    ) -> Route:
        program, ledgers = programs.update(self._recipes, placement, False), self._ledgers
        scores = all(layout.scores for layout in layouts)
        has_host_arrays = any(isinstance(x, np.ndarray) for x in batch)
        strays = [
            place
            for place, x in enumerate(batch)
            if isinstance(x, jax.Array) and not placement.holds(x)
        ]

        def route(batch: Sequence[Any]) -> None:
            if strays:
                batch = [placement.put(x) if at in strays else x for at, x in enumerate(batch)]
            arrays = Arrays(*batch)
            if has_host_arrays:
                arrays = host.owned(arrays, scores=scores)
            for lane in run(program, ledgers, placement, arrays):
                lane.follows_caller = True

        return route


def _signature(labels: Any, preds: Any, mask: Any, weight: Any, group: Any) -> tuple[Any, ...]:
    """What a route depends on. Raises `AttributeError` for all but NumPy and JAX arrays."""
    if mask is None and weight is None and group is None:
        return _x64.value, _form(labels), _form(preds)
    return _x64.value, *map(_form, (labels, preds, mask, weight, group))


def _form(x: Any) -> Any:
    if type(x) is _ndarray:
        return x.shape, x.dtype
    return None if x is None else (type(x), x.shape, x.dtype, x.sharding)
