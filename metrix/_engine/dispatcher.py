"""Checks a batch and takes it to some metrics, by a route chosen once for each kind of batch."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np

from metrix._engine import clusters, convert, host_memory, programs, tensors
from metrix._engine.host_route import HostCache, HostRoute, head_route
from metrix._engine.numpy_route import NumpyRoute
from metrix._engine.placement import Placement, in_one_place, undebugged
from metrix._engine.programs import IN_ORDER, Positions, Reader
from metrix._engine.state import Packed
from metrix._engine.store import INSIDE_JIT, StateStore, Transaction, reduce_batch
from metrix._util.messages import warn
from metrix._util.typing import AnyArray, ArrayLike, DType
from metrix.inputs._class_names import NameEncoder
from metrix.inputs._layout import Layout
from metrix.inputs._linear_head import LinearHead, is_head

Route: TypeAlias = Callable[[Sequence[AnyArray], Transaction], None]
# From an error about a metric's batch, to what comes before its message and what comes after.
Explainer: TypeAlias = Callable[[ValueError], tuple[str, str]]

_x64, _ndarray = jax.enable_x64, np.ndarray  # Even a look-up shows in the time of a small update.

_MAX_ROUTES = 256
_MANY_SHAPES = 12
# Up to this size, copying JAX arrays that are ready in host memory costs less than a call.
_MAX_BUFFERED_JAX_BYTES = 32 * 1024


class Dispatcher:
    """The way into some metrics that share a lock, all of which one compiled call updates.

    Args:
        stores: the metrics' stores.
        explainers: for each metric, what to add to an error about its batch.
        names: what errors call each input.
        positions: for each metric, where its batch lies among the inputs. By default, all read
            labels, predictions, a mask, weights, groups and clusters, in that order.
    """

    def __init__(
        self,
        stores: Sequence[StateStore],
        explainers: Sequence[Explainer],
        names: Sequence[str] = convert.FIELDS,
        positions: Sequence[Positions] | None = None,
    ) -> None:
        self._stores, self._explainers, self._names = stores, explainers, list(names)
        self._shared = stores[0].shared
        self._routes: dict[Hashable, Route] = {}
        # A rolling window must hear of each update's end, which only `route_for` tells it.
        self._shortcuts = {} if any(store.is_rolling for store in stores) else self._routes
        self._host_cache = HostCache()
        self._compiled_shapes: set[Hashable] = set()
        # What each encoder makes of some inputs, such as ids of strings, is appended to them.
        self._encoders: dict[tuple[Callable[..., Any], Positions], Positions] = {}
        readers, read = [], set()
        for store, at in zip(stores, positions or [IN_ORDER[:-1]] * len(stores), strict=True):
            row_filter = store.spec.row_filter
            labels, preds, mask, weight, group, cluster = at
            if encoder := row_filter.inputs.encoder:
                labels, preds = self._encoded(encoder, at[:2], "labels", "preds")
            if groups := row_filter.group_names:
                group, _ = self._encoded(
                    NameEncoder(groups, option="groups"), (group, None), "group", ""
                )
            if row_filter.reads_clusters:  # Examples are numbered apart for each kind of data.
                (cluster,) = self._encoded(_cluster_ids, (cluster, *at[:2]), "cluster")
            at = labels, preds, mask, weight, group, cluster
            readers.append(Reader(store.spec, at))
            read |= {preds, mask, weight}
            is_read = row_filter.reads_labels, row_filter.num_groups, row_filter.reads_clusters
            read |= set(itertools.compress((labels, group, cluster), is_read))
        self._readers = tuple(readers)
        self._unread = [place for place in range(len(self._names)) if place not in read]

    def _encoded(self, encoder: Callable[..., Any], read: Positions, *names: str) -> Positions:
        """Where the results of an encoder of these inputs will lie."""
        if (encoder, read) not in self._encoders:
            first = len(self._names)
            self._encoders[encoder, read] = tuple(range(first, first + len(names)))
            self._names += names
        return self._encoders[encoder, read]

    def update(self, inputs: Sequence[ArrayLike]) -> None:
        """Add a batch to every metric, or after an exception, to none."""
        try:
            route = self._shortcuts[_signature(inputs)]
        except (AttributeError, KeyError):
            if arrays := tensors.as_numpy(inputs):  # Those have a shortcut.
                self.update(arrays)
                return
            route = self.route_for(inputs)
        with self._shared.lock:
            changes = Transaction()
            route(inputs, changes)
            changes.commit()

    def route_for(self, inputs: Sequence[ArrayLike]) -> Route:
        """Check and convert a batch, or lists of batches. Returns the way to add these inputs."""
        batches, is_listed = self._batches(inputs)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(batches)):
            raise TypeError(INSIDE_JIT)
        with self._shared.lock:
            for batch in batches:
                self._number_examples(batch, is_pure=False)
            routes = [self._route(batch, is_listed) for batch in batches]

        def add_converted(_: Sequence[ArrayLike], changes: Transaction) -> None:
            for route, batch in zip(routes, batches, strict=True):
                route(batch, changes)
            for store in self._stores:
                store.end_update(changes)

        if len(batches) == 1 and not (is_listed or self._encoders):
            unchanged = (a is b or b is None for a, b in zip(inputs, batches[0], strict=True))
            if all(unchanged) and all(isinstance(x, np.ndarray | jax.Array | None) for x in inputs):
                self._remember(_signature(inputs), routes[0])  # The next needs no conversion.
        return add_converted

    def accumulate(self, joined: Packed, inputs: Sequence[ArrayLike]) -> Packed:
        """The pure counterpart of `update`, on the metrics' joined states."""
        for batch in self._batches(inputs)[0]:
            self._number_examples(batch, is_pure=True)
            owned = list(map(_for_jax, batch, self._host_types(batch)))
            _, owned, joined = in_one_place(self._readers[0].batch(owned).preds, owned, joined)
            joined = programs.accumulate(self._readers)(joined, owned)
            tensors.give_back(batch, joined.sums)
        return joined

    def _batches(self, inputs: Sequence[ArrayLike]) -> tuple[list[list[AnyArray]], bool]:
        given = list(inputs)
        for encoder, at in self._encoders:
            read = (None if place is None else inputs[place] for place in at)
            with jax.transfer_guard("allow"):
                given += undebugged(encoder, *read)
        for place in self._unread:
            given[place] = None
        if any(reader.batch(given).preds is None for reader in self._readers):
            raise TypeError("preds is None; a metric without labels is fed by update(None, values)")
        paired = [place for r in self._readers for place in r.positions[:2] if place is not None]
        return convert.as_batches(given, self._names, paired)

    def _number_examples(self, batch: list[AnyArray], *, is_pure: bool) -> None:
        """Give the metrics that need clusters, and were given none, a number for each example."""
        waiting = [
            r.row_filter.reads_clusters and r.batch(batch).cluster is None for r in self._readers
        ]
        if not any(waiting):
            return
        each = zip(self._stores, self._readers, self._layouts(batch), strict=True)
        for store, reader, layout in itertools.compress(each, waiting):
            ids = clusters.numbered(0 if is_pure else store.num_examples, layout.rows)
            batch[cast(int, reader.positions[-1])] = ids
            store.num_examples += 0 if is_pure else len(ids)

    def _layouts(self, batch: Sequence[AnyArray]) -> list[Layout]:
        layouts = []
        for reader, explain in zip(self._readers, self._explainers, strict=True):
            try:
                layouts.append(reader.row_filter.layout(reader.batch(batch)))
            except ValueError as error:
                title, remedy = explain(error)
                raise ValueError(f"{title}: {error}{remedy}") from None
        return layouts

    def _host_types(self, batch: Sequence[AnyArray]) -> list[DType | None]:
        """Checks the shapes. An input that is only read as a mask goes to a device as booleans."""
        self._layouts(batch)
        others = {at for r in self._readers for at in r.positions[:2] + r.positions[3:]}
        return [None if place in others else np.dtype(bool) for place in range(len(batch))]

    def _route(self, batch: Sequence[AnyArray], is_listed: bool) -> Route:
        arrays, structure = jax.tree.flatten(batch, is_leaf=lambda x: x is None)
        is_plain = not is_listed and len(arrays) == len(batch)
        key = _signature(arrays) if is_plain else (_signature(arrays), is_listed, structure)
        return self._routes.get(key) or self._remember(key, self._choose_route(batch, is_listed))

    def _remember(self, key: Hashable, route: Route) -> Route:
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = route
        return route

    def _choose_route(self, batch: Sequence[AnyArray], is_listed: bool) -> Route:
        preds = [reader.batch(batch).preds for reader in self._readers]
        on_device = [x for x in jax.tree.leaves((preds, batch)) if isinstance(x, jax.Array)]
        placement = Placement.widest(on_device)
        if lent := [x for x in batch if isinstance(x, tensors.DeviceTensor)]:
            return self._device_route(batch, placement or Placement(lent[0].sharding))
        with_rows = [jax.tree.leaves(x)[0] for x in batch if x is not None]
        if placement is None or all(isinstance(x, np.ndarray) for x in with_rows):
            return self._host_route(batch, placement)
        is_near = placement.is_one_cpu and all(map(placement.holds, on_device))
        if not is_near or any(map(is_head, batch)):
            return self._device_route(batch, placement)
        is_small = sum(x.nbytes for x in jax.tree.leaves(batch)) <= _MAX_BUFFERED_JAX_BYTES
        if is_small and not is_listed and placement == Placement.default():
            buffered = self._host_route(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch))
            return _if_ready(batch, buffered, self._device_route(batch, placement))
        direct = self._device_route(batch, placement)
        on_numpy = NumpyRoute(self._stores, self._readers, batch, _signature(batch))
        briefly, rows = _if_ready(batch, on_numpy.add, direct), math.prod(preds[0].shape[:1])

        def either(inputs: Sequence[AnyArray], changes: Transaction) -> None:
            (briefly if on_numpy.affords(rows) else direct)(inputs, changes)

        return either

    def _host_route(self, batch: Sequence[AnyArray], of_heads: Placement | None = None) -> Route:
        alike: dict[tuple[Positions, Layout], list[StateStore]] = {}
        for store, reader, layout in zip(
            self._stores, self._readers, self._layouts(batch), strict=True
        ):
            alike.setdefault((reader.positions, layout), []).append(store)

        def route(stores: list[StateStore], at: Positions, layout: Layout) -> Route:
            reader = Reader(stores[0].spec, at)
            if of_heads and is_head(reader.batch(batch).preds):
                return head_route(self._host_cache, stores, reader, layout, of_heads)
            return HostRoute(self._host_cache, stores, reader, layout, batch).add

        routes = [route(stores, *key) for key, stores in alike.items() if key[1].num_rows]

        def each_in_turn(inputs: Sequence[AnyArray], changes: Transaction) -> None:
            for route in routes:
                route(inputs, changes)

        return routes[0] if len(routes) == 1 else each_in_turn

    def _device_route(self, batch: Sequence[AnyArray], placement: Placement) -> Route:
        program = programs.update(self._readers, placement)
        targets = [store.on(placement) for store in self._stores]
        steps: list[tuple[int, Callable[[AnyArray], AnyArray]]] = []
        has_tensors = any(isinstance(x, tensors.DeviceTensor) for x in batch)
        for place, (x, dtype) in enumerate(zip(batch, self._host_types(batch), strict=True)):
            if x is None:
                steps.append((place, lambda _: None))  # No metric reads whatever is given here.
            elif isinstance(x, np.ndarray):
                steps.append((place, functools.partial(host_memory.owned, dtype=dtype)))
            elif isinstance(x, tensors.DeviceTensor):
                steps.append((place, operator.methodcaller("lend", dtype)))
                if x.sharding != placement.sharding:
                    steps.append((place, placement.put))
            elif is_head(x) and isinstance(jax.tree.leaves(x)[0], np.ndarray):
                steps += [(place, _with_own_rows), (place, placement.put)]
            elif not all(map(placement.holds, jax.tree.leaves(x))):
                steps.append((place, placement.put))
        shapes = tuple(x.shape for x in batch if x is not None)

        def on_device(inputs: Sequence[AnyArray], changes: Transaction) -> None:
            if len(self._compiled_shapes) < _MANY_SHAPES and shapes not in self._compiled_shapes:
                self._note_compilation(shapes)
            arrays = list(inputs)
            for place, step in steps:
                arrays[place] = step(arrays[place])
            result = reduce_batch(program, targets, arrays, changes)
            if has_tensors:
                tensors.give_back(inputs, result)
            for states in targets:
                states.follows_caller = result

        return on_device

    def _note_compilation(self, shapes: Hashable) -> None:
        self._compiled_shapes.add(shapes)
        if len(self._compiled_shapes) == _MANY_SHAPES:
            warn(
                f"a metric has been given JAX arrays of {_MANY_SHAPES} different shapes, and each "
                "new one takes a compilation; pad the batches to a few lengths and pass mask= (see "
                "metrix.pad_batch), or pass NumPy arrays, which need no more"
            )


def _if_ready(batch: Sequence[AnyArray], on_host: Route, otherwise: Route) -> Route:
    """JAX arrays on a CPU can be read as NumPy's without a copy, once they have been computed."""
    # NumPy first tries the buffer protocol, which fails slowly for types such as bfloat16.
    converters = [
        (place, np.asarray if x.dtype.kind != "V" else operator.methodcaller("__array__"))
        for place, x in enumerate(batch)
        if isinstance(x, jax.Array)
    ]

    def route(inputs: Sequence[AnyArray], changes: Transaction) -> None:
        arrays = list(inputs)
        for place, to_numpy in converters:
            if not inputs[place].is_ready():
                return otherwise(inputs, changes)
            arrays[place] = to_numpy(inputs[place])
        return on_host(arrays, changes)

    return route


def _cluster_ids(cluster: ArrayLike, *_: ArrayLike) -> tuple[ArrayLike]:
    return (clusters.cluster_ids(cluster),)


def _with_own_rows(head: LinearHead) -> LinearHead:
    """The caller may overwrite hidden states on the host before JAX has read them."""
    own: LinearHead = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, head)
    return own


def _for_jax(x: AnyArray, dtype: DType | None) -> AnyArray:
    if is_head(x):
        return _with_own_rows(x)
    return x.lend(dtype) if isinstance(x, tensors.DeviceTensor) else host_memory.owned(x, dtype)


def _signature(inputs: Sequence[ArrayLike]) -> tuple[object, ...]:
    """What a route depends on. Raises `AttributeError` for all but NumPy and JAX arrays."""
    forms = [
        None
        if x is None
        else (x.shape, x.dtype)
        if type(x) is _ndarray
        else (x.sharding, type(x), x.shape, x.dtype)
        for x in inputs
    ]
    return _x64.value, *forms
