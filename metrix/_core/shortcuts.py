"""Functions that do in one call what would take several of a metric's methods."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from metrix._core import arguments, plain, subclassing
from metrix._core.base import EvalMetric, leaves
from metrix._core.composite import CompositeEvalMetric
from metrix._core.registry import MetricLike, create
from metrix._util.typing import ArrayLike
from metrix.inputs._linear_head import is_head

M = TypeVar("M", bound=EvalMetric)


def evaluate(
    metric: MetricLike,
    labels: ArrayLike,
    preds: ArrayLike,
    *,
    mask: ArrayLike = None,
    weight: ArrayLike = None,
    group: ArrayLike = None,
    **kwargs: Any,
) -> Any:
    """Compute a metric of one batch. All rows are at hand, so none needs a histogram.

    >>> evaluate("f1", [1, 1, 0, 1], [0.9, 0.2, 0.7, 0.4], threshold=0.5)
    0.4
    >>> evaluate(["mae", "mse"], [1, 2], [2, 5])
    {'mae': 2.0, 'mse': 5.0}

    Args:
        metric: anything that `create` takes. An instance is not changed, and its rows don't count.
        labels: the labels, or None for a metric of plain values.
        preds: the predictions, or the values.
        mask: zero for rows to leave out.
        weight: how much each row counts.
        group: each row's group, for `PerGroup`.
        **kwargs: the metric's arguments.

    Returns:
        The value, or for a composite or a metric with several values, a dict of them by name.

    Raises:
        InvalidInputError: if a value cannot be right, such as a label that is out of range.
        ValueError: if the shapes don't fit.
    """
    fresh = create(metric, **kwargs).clone()
    fresh = fresh if is_head(preds) else fresh._exact()
    fresh._check_read(group, None)
    batch = labels, preds, mask, weight, group
    # The value is about to be awaited anyway, and NumPy can read a finished array on a CPU.
    jax.block_until_ready([x for x in batch if isinstance(x, jax.Array)])
    plain.prepare(fresh, *batch)()
    values = dict(fresh.get_name_value())
    is_single = len(values) == 1 and not isinstance(fresh, CompositeEvalMetric)
    return values.popitem()[1] if is_single else values


def merge(metrics: Iterable[M]) -> M:
    """Make a metric that has seen the rows of all of these, such as one from each shard.

    They must be made of the same functions. Two functions are the same if their code, and the
    values that it reads, were equal when the metrics were made, down to two calls deep. If a
    function keeps a count or a cache, make the metrics before using any, or `clone()` one. A JAX or
    PyTorch array of over a million elements counts only by its shape, and `merge_state` and
    checkpoints know a function only by its name.

    >>> import metrix
    >>> shards = [metrix.Mean(), metrix.Mean()]
    >>> shards[0].update(None, [1, 2])
    >>> shards[1].update(None, [6])
    >>> merge(shards).get()
    ('mean', 3.0)

    Args:
        metrics: metrics that were made with the same arguments. They are not changed.

    Returns:
        A new metric, with their windows merged into one and their epochs into one.

    Raises:
        ValueError: if there are none, or they are not alike.
        TypeError: if a metric in MXNet's style keeps more than its totals.
    """
    if not isinstance(metrics, Iterable):
        raise TypeError("merge takes a list of metrics, as in metrix.merge([a, b])")
    copies = [copy.deepcopy(each) for each in metrics if leaves(each) is not None]
    if not copies:
        raise ValueError("there are no metrics to merge; pass at least one")
    kinds = [list(map(arguments.identity, leaves(each))) for each in copies]
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise ValueError(
            f"cannot merge {', '.join(kinds[0])} with {', '.join(other)}; make them the same way"
        )
    for total, *rest in zip(*map(leaves, copies), strict=True):
        if own := [name for each in (total, *rest) for name in subclassing.own_state(each)]:
            raise TypeError(
                f"merge adds up only sum_metric and num_inst, but {total.name} also keeps "
                f"{own[0]}; subclass metrix.Metric instead"
            )
        for member in rest:
            total._take_rows_of(member)
    return copies[0]
