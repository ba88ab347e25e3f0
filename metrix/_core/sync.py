"""Merges a metric over the processes of `jax.distributed`."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from metrix._core import collectives, members, settings
from metrix._core.base import EvalMetric
from metrix._core.ledger import Holdings, Slot, on_host
from metrix._core.metric import Metric
from metrix._core.placement import outside_any_mesh
from metrix._core.state import State
from metrix._core.wide_total import WideTotal

M = TypeVar("M", bound=EvalMetric)

_AXIS = "processes"
_SHARED = (Slot(closed=False, shared=True), Slot(closed=True, shared=True))


def sync(metric: M) -> M:
    """A new metric with the window and the epoch of all `jax.distributed` processes.

    Every process must call it, with the same kind of metric, which is not changed. Rows that all
    processes already hold (from global arrays, `all_reduce` or an earlier `sync`) count once.

    >>> import metrix
    >>> metric = metrix.Accuracy()
    >>> metric.update([0, 1], [0, 0])
    >>> metrix.sync(metric).get()
    ('accuracy', 0.5)
    """
    held = members.holdings(metric)
    total: Any = members.copy_to_fill(metric)
    pairs = list(zip(members.members(metric), members.members(total), strict=True))
    plain = [new for _, new in pairs if not isinstance(new, Metric)]
    _check_alike(metric, plain)
    for old, new in pairs:
        if isinstance(old, Metric) and isinstance(new, Metric):
            new._ledger.replace(_merged(old, held[old]))
    for member in plain:
        _add_up(member)
    synced: M = total
    return synced


def _check_alike(metric: EvalMetric, plain: Sequence[EvalMetric]) -> None:
    """Every process raises or none does, so that none is left waiting."""
    kind = ", ".join(f"{settings.describe(m)} named {m.name!r}" for m in members.members(metric))
    stray = [name for member in plain for name in _state_beside_totals(member)]
    found = _gathered(np.array([_digest(kind.encode()), len(stray)], np.uint64))
    if others := np.flatnonzero(found[:, 0] != found[jax.process_index(), 0]).tolist():
        raise ValueError(
            f"processes {others} passed sync another metric than process {jax.process_index()}, "
            f"which passed {kind}; make the same one in each, with the same arguments"
        )
    if len(found) > 1 and found[:, 1].any():
        raise TypeError(
            "sync adds up only sum_metric and num_inst of a metric in MXNet's style, but this one "
            f"also keeps {stray or 'other state'}; subclass metrix.Metric instead"
        )


def _state_beside_totals(metric: EvalMetric) -> list[str]:
    fresh = copy.deepcopy(metric)
    fresh.reset()
    names = vars(metric).keys() - {"sum_metric", "num_inst", "_global", "_closed", "_shared"}
    now, then = ({n: vars(m).get(n) for n in names} for m in (metric, fresh))
    kinds = (int, float, list, dict, set, np.ndarray, np.generic, jax.Array)
    return sorted(n for n in names if isinstance(now[n], kinds) and repr(now[n]) != repr(then[n]))


def _merged(metric: Metric, held: Holdings) -> Holdings:
    empty = metric._ledger.recipe.empty
    tallies = np.array([held.get(slot, empty).tally.value[:-1] for slot in _SHARED], np.int64)
    found = _gathered(tallies)
    holders = np.flatnonzero(found.any(axis=(1, 2)))
    if len(np.unique(found[holders], axis=0)) > 1:
        raise ValueError(
            f"{metric.name}: the processes disagree about the rows that they all hold; use global "
            "arrays, all_reduce, reset_local() and load in every process alike"
        )
    merged = {}
    for slot in _SHARED:
        state = held.get(slot._replace(shared=False), empty)
        if slot in held and jax.process_index() in holders[:1]:
            state = state.merge(held[slot])
        merged[slot] = _all_reduced(state)
    return merged


def _add_up(metric: EvalMetric) -> None:
    totals = metric.sum_metric, metric.num_inst, metric.global_sum_metric, metric.global_num_inst
    counted = (0, 0, 0, 0) if jax.process_index() == 0 else metric._shared
    sums = [_summed(np.subtract(a, b)) for a, b in zip(totals, counted, strict=True)]
    closed = (np.subtract(whole, part) for whole, part in zip(sums[2:], sums[:2], strict=True))

    def like_own(value: Any) -> Any:
        keeps_array = np.ndim(value) and not isinstance(totals[0], list)
        own = np.array(value) if keeps_array else np.asarray(value).tolist()
        return WideTotal(own) if isinstance(own, float) else own

    metric.sum_metric, metric.num_inst = map(like_own, sums[:2])
    metric.global_sum_metric, metric.global_num_inst = map(like_own, sums[2:])
    vars(metric).update(_closed=tuple(map(like_own, closed)), _shared=tuple(sums))


def _summed(value: Any) -> Any:
    """The sum over processes, where one that saw no data may hold a plain zero."""
    own = np.asarray(value, np.float64)
    shapes = _gathered(np.array([*own.shape, -1, -1, -1, -1][:4], np.int64))
    shape = np.broadcast_shapes(*(tuple(each[each >= 0]) for each in shapes))
    total = _gathered(np.broadcast_to(own, shape)).sum(axis=0)
    is_whole = _gathered(np.array(np.asarray(value).dtype.kind in "iu", np.int64)).all()
    return total.astype(np.int64) if is_whole else total


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _gathered(own: NDArray[Any]) -> NDArray[Any]:
    """Every process's array of 64-bit numbers, stacked."""
    if jax.process_count() == 1:
        return own[None]
    words = _stacked(np.array(own).reshape(-1).view(np.uint32))
    return np.array(outside_any_mesh(_programs()[0], words)).view(own.dtype).reshape(-1, *own.shape)


def _all_reduced(state: State) -> State:
    if jax.process_count() == 1:
        return state
    return on_host(outside_any_mesh(_programs()[1], jax.tree.map(_stacked, state)))


def _stacked(own: NDArray[Any]) -> jax.Array:
    shape, sharding = (
        (jax.process_count(), *own.shape),
        NamedSharding(_mesh(), PartitionSpec(_AXIS)),
    )
    return jax.make_array_from_callback(shape, sharding, lambda _: own[None])


@functools.cache
def _mesh() -> Mesh:
    """One device of each process."""
    first = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    return Mesh(np.array(first), _AXIS)


@functools.cache
def _programs() -> tuple[Any, Any]:
    def reduce(stacked: State) -> State:
        return collectives.all_reduce(jax.tree.map(lambda x: x[0], stacked), _AXIS)

    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(_mesh(), PartitionSpec()))
    specs: Any = {"in_specs": PartitionSpec(_AXIS), "out_specs": PartitionSpec()}
    return gather, jax.jit(jax.shard_map(reduce, mesh=_mesh(), **specs))
