"""Merges a metric over the processes of `jax.distributed` or `torch.distributed`."""

import copy
import functools
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from metrix._core import arguments, subclassing, totals
from metrix._core.base import EvalMetric, leaves
from metrix._core.metric import Metric, spec_of
from metrix._core.totals import Total, WideTotal
from metrix._engine.gather import ProcessGroup, all_gather
from metrix._engine.state import Packed, State
from metrix._engine.store import Holdings, Slot

M = TypeVar("M", bound=EvalMetric)
T = TypeVar("T")


class _Sent(NamedTuple):
    """What one process sends. `held` has an entry for each member, compressed until it is used."""

    kind: str
    own_state: list[str]
    held: list[bytes]


def sync(metric: M, group: ProcessGroup = None) -> M:
    """Merge a metric over all processes of `jax.distributed` or `torch.distributed`.

    Every process must call it, with the same kind of metric. Rows that all processes already hold
    (from global arrays, `all_reduce` or an earlier `sync`) count once.

    >>> import metrix
    >>> metric = metrix.Accuracy()
    >>> metric.update([0, 1], [0, 0])
    >>> metrix.sync(metric).get()
    ('accuracy', 0.5)

    Args:
        metric: this process's metric, which is not changed.
        group: a process group of `torch.distributed`, to merge over its members alone. Where
            ranks share their rows, as under tensor parallelism, pass the data-parallel group.

    Returns:
        A new metric with the window and the epoch of all processes.

    Raises:
        ValueError: in every process, if they pass different metrics or disagree about the rows
            that they all hold.
        TypeError: in every process, if a metric in MXNet's style keeps more than its totals,
            or if `group` is no process group that this process belongs to.
        RuntimeError: if a launcher started several processes, but they are not connected.
    """
    return sync_by(metric, functools.partial(all_gather, group=group))


def sync_in_place(metric: EvalMetric) -> None:
    """`sync` for a metric that is metrix's own copy, and that others refer to."""
    sync_by(metric, all_gather, into=metric)


def gathered(own: T) -> list[T]:
    """Every process's object, in the order of their ranks."""
    return list(map(pickle.loads, all_gather(pickle.dumps(own))))


class Absorbs(Protocol):
    def absorb(self, other: Self) -> None:
        """Take in what another of its kind has seen."""


A = TypeVar("A", bound=Absorbs)


def merged(own: A) -> A:
    """Every process's object as one, which is the same in all of them."""
    first, *others = gathered(own)
    for other in others:
        first.absorb(other)
    return first


def sync_by(metric: M, gather: Callable[[bytes], list[bytes]], into: M | None = None) -> M:
    """Merge a metric over the processes whose messages `gather` returns for this one's."""
    originals = leaves(metric)
    total = copy.deepcopy(metric) if into is None else into
    members = leaves(total)
    own = _Sent(
        ", ".join(map(arguments.identity, members)),
        [name for member in originals for name in subclassing.own_state(member)],
        [zlib.compress(pickle.dumps(_held_by(member)), 1) for member in members],
    )
    everyone: list[_Sent] = list(map(pickle.loads, gather(pickle.dumps(own))))
    # All processes see the same messages, so all raise or none does, and none is left waiting.
    if others := [index for index, sent in enumerate(everyone) if sent.kind != own.kind]:
        raise ValueError(
            f"processes {others} passed sync another metric than this one, which passed "
            f"{own.kind}; make the same one in each, with the same arguments"
        )
    if len(everyone) > 1 and (names := sorted({n for sent in everyone for n in sent.own_state})):
        raise TypeError(
            "sync adds up only sum_metric and num_inst of a metric in MXNet's style, but this one "
            f"also keeps {names}; subclass metrix.Metric instead"
        )
    for number, member in enumerate(members):
        parts = (pickle.loads(zlib.decompress(sent.held[number])) for sent in everyone)
        if isinstance(member, Metric):
            member._restore_held(_merged(member, parts))
        else:
            _add_up(member, list(parts))
    return total


def _held_by(member: EvalMetric) -> object:
    if isinstance(member, Metric):
        return {slot: spec_of(member).pack(state) for slot, state in member._held().items()}
    whole = member.sum_metric, member.num_inst, member.global_sum_metric, member.global_num_inst
    return totals.copied(list(whole)), member._shared


def _merged(metric: Metric, everyone: Iterable[dict[Slot, Packed]]) -> Holdings:
    total: Holdings = {}
    common: dict[Slot, Packed] = {}
    for held in everyone:
        shared = {slot: packed for slot, packed in held.items() if slot.shared}
        if common and shared and not _are_equal(metric, common, shared):
            raise ValueError(
                f"{metric.name}: the processes disagree about the rows that they all hold; use "
                "global arrays, all_reduce, reset_local() and load in every process alike"
            )
        for slot, packed in held.items():
            if not (slot.shared and common):
                state, into = spec_of(metric).unpack(packed), slot._replace(shared=True)
                total[into] = total[into].merge(state) if into in total else state
        common = common or shared
    return total


def _are_equal(metric: Metric, a: dict[Slot, Packed], b: dict[Slot, Packed]) -> bool:
    """Whether they hold the same rows. Devices may round the same sum a little differently."""
    empty = spec_of(metric).pack(spec_of(metric).empty)
    both = [[held.get(slot, empty) for slot in sorted({*a, *b})] for held in (a, b)]
    states: list[list[State]] = [list(map(spec_of(metric).unpack, each)) for each in both]
    return all(
        np.array_equal(x.tally.value[:-1], y.tally.value[:-1])
        and all(map(_is_close, jax.tree.leaves(x.totals), jax.tree.leaves(y.totals)))
        for x, y in zip(*states, strict=True)
    )


def _is_close(a: Total, b: Total) -> bool:
    size = np.max(abs(np.nan_to_num(a, posinf=0, neginf=0)), initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-6 * size, equal_nan=True)


def _add_up(metric: EvalMetric, everyone: Sequence[tuple[list[Total], Sequence[Total]]]) -> None:
    """The first process brings all that it holds, and the others only what is theirs alone."""
    alone = (list(map(np.subtract, whole, shared)) for whole, shared in everyone[1:])
    sums = [functools.reduce(np.add, each) for each in zip(everyone[0][0], *alone, strict=True)]
    closed = map(np.subtract, sums[2:], sums[:2])
    is_list = any(isinstance(whole[0], list) for whole, _ in everyone)

    def like_own(value: Total) -> Total:
        own = np.array(value) if np.ndim(value) and not is_list else np.asarray(value).tolist()
        return WideTotal(own) if isinstance(own, float) else own

    metric.sum_metric, metric.num_inst = map(like_own, sums[:2])
    metric.global_sum_metric, metric.global_num_inst = map(like_own, sums[2:])
    vars(metric).update(_closed=tuple(map(like_own, closed)), _shared=tuple(map(like_own, sums)))
