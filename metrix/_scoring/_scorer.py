"""Feeds a model's outputs to metrics."""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix._core.registry import create
from metrix._engine.convert import as_array
from metrix._metrics.classification.accuracy import Accuracy, TopKAccuracy
from metrix._scoring._batch import Batch
from metrix._scoring._outputs import main_output
from metrix._scoring.mxnet_style import as_lists, expects_lists
from metrix.inputs._layout import same_rows, squeezed


class Scorer:
    """Feeds fresh copies of `metrics`. With None, the first batch decides which metrics to use."""

    def __init__(self, metrics: Any, list_takers: Collection[str] | None = None) -> None:
        self.members: list[EvalMetric] = []
        # The names of the members whose `update` expects lists. The first batch tells.
        self.list_takers = list_takers
        self._feeds: list[CompositeEvalMetric] | None = None
        self._has_defaults = metrics is None
        if metrics is not None:
            self._use(copy.deepcopy(create(metrics)))

    def prepare(self, batch: Batch, outputs: Any) -> list[CompositeEvalMetric]:
        """Settle what depends on the first batch, and group the members that take the same data."""
        if self._feeds is None:
            if self._has_defaults and batch.labels is not None:
                self._use(create(_defaults_or_error(batch, outputs)))
            if self.list_takers is None:
                self.list_takers = {
                    str(member.name)
                    for member in self.members
                    if expects_lists(member, *fields(member, batch, outputs)[:3])
                }
            alike: dict[str, list[EvalMetric]] = {}
            for member in self.members:
                key = member.label_names, member.output_names, self._takes_lists(member)
                alike.setdefault(repr(key), []).append(member)
            self._feeds = list(map(CompositeEvalMetric, alike.values()))
        return self._feeds

    def update(self, batch: Batch, outputs: Any) -> None:
        for feed in self.prepare(batch, outputs):
            labels, preds, *rest = fields(feed.metrics[0], batch, outputs)
            if self._takes_lists(feed.metrics[0]):
                labels, preds = as_lists(labels, preds)
            feed.update(labels, preds, *rest)
        if self._has_defaults and not self.members and batch.labels is not None:
            raise ValueError("this batch has labels, but the first had none; label all or none")

    def values(self) -> dict[str, Any]:
        return dict(pair for member in self.members for pair in member.get_name_value())

    def directions(self) -> dict[str, bool | None]:
        """For each value, whether higher is better."""
        return {name: each.higher_is_better for each in self.members for name in names_of(each)}

    def _use(self, metric: EvalMetric) -> None:
        metric.reset()
        self.members = list(_leaves(metric))

    def _takes_lists(self, member: EvalMetric) -> bool:
        return str(member.name) in (self.list_takers or ())


def default_metrics(batch: Batch, outputs: Any) -> list[EvalMetric]:
    """Top-1 and, with more than five classes, top-5. Empty unless this looks like a classifier."""
    if not hasattr(batch.labels, "shape"):
        return []
    labels, scores = tuple(batch.labels.shape), as_array(main_output(outputs), "the output")
    if same_rows(labels, scores.shape):
        return [] if jnp.issubdtype(scores.dtype, jnp.floating) else [Accuracy()]
    if not scores.ndim or np.prod(labels) != np.prod(scores.shape[:-1]):
        return []
    return [Accuracy(), TopKAccuracy(top_k=5)] if scores.shape[-1] > 5 else [Accuracy()]


def fields(member: EvalMetric, batch: Batch, outputs: Any) -> tuple[Any, ...]:
    """The arguments of `member.update`."""
    labels = batch.labels
    if member.label_names and isinstance(labels, Mapping):
        labels = _named(labels, member.label_names, "label_names")
    if member.output_names and isinstance(outputs, Mapping):
        outputs = _named(outputs, member.output_names, "output_names")
    else:
        outputs = main_output(outputs)
    return labels, outputs, _mask_for(labels, batch.mask), batch.weight, batch.group


def names_of(member: EvalMetric) -> list[str]:
    """The names that the metric reports its values under, which an overridden `get` may choose."""
    with warnings.catch_warnings(action="ignore"):  # Reading the values gives them.
        return [name for name, _ in member.get_name_value()]


def _defaults_or_error(batch: Batch, outputs: Any) -> list[EvalMetric]:
    if metrics := default_metrics(batch, outputs):
        return metrics
    labels = getattr(batch.labels, "shape", None)
    given = f"in a {type(batch.labels).__name__}" if labels is None else tuple(labels)
    raise ValueError(
        "the default metrics take class labels, and class ids or scores with one more axis at the "
        f"end; got labels {given} and outputs {tuple(main_output(outputs).shape)}. Pass metrics=, "
        'such as "mse", Accuracy(threshold=0.5), Accuracy(one_hot=True) or Accuracy(axis=1)'
    )


def _leaves(metric: EvalMetric) -> Iterator[EvalMetric]:
    """Opens composites, and hands their names down. A subclass may have its own `update` or `get`,
    so it stays whole, where `members` would open it.
    """
    if type(metric) is not CompositeEvalMetric:
        yield metric
        return
    for member in metric.metrics:
        member.output_names = member.output_names or metric.output_names
        member.label_names = member.label_names or metric.label_names
        yield from _leaves(member)


def _named(given: Mapping[str, Any], names: Sequence[str], option: str) -> Any:
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"{option} asks for {missing}, but there are only {list(given)}")
    return given[names[0]] if len(names) == 1 else [given[name] for name in names]


def _mask_for(labels: Any, mask: Any) -> Any:
    """A mask of tokens keeps a sentence's one label if it keeps any of its tokens."""
    if mask is None or not getattr(labels, "ndim", 0):
        return mask
    depth, shape = len(squeezed(tuple(labels.shape))) or 1, squeezed(tuple(np.shape(mask)))
    if len(shape) <= depth or shape[0] != labels.shape[0]:
        return mask
    return np.asarray(mask).any(axis=tuple(range(depth, np.ndim(mask))))
