"""Feeds a model's outputs to metrics."""

import collections
import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metrix._core.base import EvalMetric, leaves
from metrix._core.binding import Binding, Entries, Names, pick
from metrix._core.composite import CompositeEvalMetric
from metrix._core.metric import Metric
from metrix._core.registry import MetricLike, create
from metrix._core.sync import sync_in_place
from metrix._data.batch import Batch
from metrix._data.outputs import main_output, on_host
from metrix._engine.convert import as_array, from_torch, holds_numbers
from metrix._metrics.classification.accuracy import Accuracy, TopKAccuracy
from metrix._metrics.classification.likelihood import Perplexity
from metrix._metrics.detection.boxes import Detections
from metrix._models import Outputs
from metrix._scoring.distances import ScoreKind
from metrix._scoring.logits import class_inputs, watch
from metrix._scoring.mxnet_style import as_lists, expects_lists
from metrix._util.trees import is_array
from metrix._util.typing import ArrayLike, Value
from metrix.inputs._causes import InvalidInputError
from metrix.inputs._layout import same_rows, squeezed


class _Alike(NamedTuple):
    """Members that take the same data, with the first one's binding and what any of them reads."""

    composite: CompositeEvalMetric
    binding: Binding
    reads: Mapping[str, bool]


class Scorer:
    """Feeds fresh copies of `metrics`. With None, the first batch decides which metrics to use."""

    def __init__(
        self, metrics: MetricLike | None, list_takers: Collection[str] | None = None
    ) -> None:
        self.metric: EvalMetric | None = None
        self.members: list[EvalMetric] = []
        # The names of the members whose `update` expects lists. The first batch tells.
        self.list_takers = list_takers
        self._groups: list[_Alike] | None = None
        self._has_defaults = metrics is None
        self._logits: dict[str, ScoreKind] = collections.defaultdict(ScoreKind)
        if metrics is not None:
            self._use(_copy_of(create(metrics)))

    def prepare(self, batch: Batch, outputs: Outputs) -> list[_Alike]:
        """Settle what depends on the first batch, and group the members that take the same data."""
        if self._groups is None:
            if self._has_defaults and batch.labels is not None:
                self._use(create(_defaults_or_error(batch, outputs)))
            if batch.labels is None and any(type(each) is Perplexity for each in self.members):
                raise ValueError(
                    "perplexity needs labels; to take each position's next token, give "
                    'task="next_token"'
                )
            if self.list_takers is None:
                given = ((it, *fields(it, batch, outputs)) for it in with_rows(self.members))
                self.list_takers = {
                    str(member.name)
                    for member, labels, preds, extras in given
                    if expects_lists(member, labels, preds, extras["mask"])
                }
            alike: dict[str, list[EvalMetric]] = {}
            for member in with_rows(self.members):
                binding = member._binding()
                form = self._takes_lists(member), _are_its_boxes(member, outputs)
                key = _resolve(member, binding, batch, outputs)[:2], dict(binding.extras), form
                alike.setdefault(repr(key), []).append(member)
            groups = map(CompositeEvalMetric, alike.values())
            self._groups = [_Alike(x, x.metrics[0]._binding(), x._binding().reads) for x in groups]
        return self._groups

    def update(self, batch: Batch, outputs: Outputs) -> None:
        for group, binding, reads in self.prepare(batch, outputs):
            first = group.metrics[0]
            labels, preds, extras = fields(first, batch, outputs, binding)
            data = as_lists(labels, preds) if self._takes_lists(first) else [labels, preds]
            group.update(*data, **{key: x for key, x in extras.items() if reads.get(key, True)})
            for member in group.metrics:
                self._watch_logits(member, preds, extras["mask"])
        if self._has_defaults and not self.members and batch.labels is not None:
            raise ValueError("this batch has labels, but the first had none; label all or none")

    def values(self) -> dict[str, Value]:
        for name in (name for name, kind in self._logits.items() if kind.is_softmax):
            raise InvalidInputError(
                f"{name} reads logits, but each row of the outputs is a distribution, as a softmax "
                "gives; score the logits, or name the metric with from_logits=False"
            )
        return dict(pair for member in self.members for pair in member.get_name_value())

    def sync(self) -> None:
        """Give each member the rows of all processes."""
        for member in with_rows(self.members):
            sync_in_place(member)

    def directions(self) -> dict[str, bool | None]:
        """For each value, whether higher is better."""
        return {name: each.higher_is_better for each in self.members for name in names_of(each)}

    def _use(self, metric: EvalMetric) -> None:
        metric.reset()
        if any(isinstance(m, Metric) and m._store.is_rolling for m in leaves(metric)):
            raise TypeError("a score covers all batches, so pass the metric inside Rolling")
        # A subclass of the composite may have its own `update` or `get`, so it is not opened.
        self.metric, self.members = metric, leaves(metric, opens_subclasses=False)
        # A member without names of its own takes those of the nearest composite around it.
        for outer in reversed(list(metric._walk(opens_subclasses=False))):
            for member in leaves(outer, opens_subclasses=False):
                member.output_names = member.output_names or outer.output_names
                member.label_names = member.label_names or outer.label_names

    def _watch_logits(self, member: EvalMetric, preds: ArrayLike, mask: ArrayLike) -> None:
        """Follow what a member takes for logits, until a row shows that it is no softmax."""
        for classes in (each for each in class_inputs([member]) if each.from_logits):
            has_axis = is_array(preds) and len(preds.shape) > 1 and classes.threshold is None
            kind = self._logits[str(member.name)]
            if has_axis and kind.is_distribution:
                watch(kind, preds, classes.axis, mask)

    def _takes_lists(self, member: EvalMetric) -> bool:
        return str(member.name) in (self.list_takers or ())


def with_rows(members: Sequence[EvalMetric]) -> list[EvalMetric]:
    """The members that read rows, and are not derived from other members' values."""
    return [member for member in members if not member._is_derived]


def check_read(
    batch: Batch,
    members: Sequence[EvalMetric],
    *,
    has_figures: bool = False,
    has_losses: bool = False,
) -> None:
    """Raise for groups or weights that nothing reads. Figures, such as the cosine, read weights,
    and a report's losses are given by group.
    """
    if batch.group is not None and not (has_losses or any(map(_reads_own_groups, members))):
        raise TypeError(
            "no metric reads the batch's group=; leave it out, or for a value for each group, pass "
            "metrix.PerGroup(metric, num_groups) among the metrics"
        )
    if batch.weight is not None and not (members or has_figures):
        raise TypeError(
            "no metric reads the batch's weight=; leave it out, or give labels and metrics"
        )


def _reads_own_groups(member: EvalMetric) -> bool:
    """Whether it reads the batch's groups, and not those that its `on` names."""
    binding = member._binding()
    return binding.reads["group"] and "group" not in binding.extras


def default_metrics(batch: Batch, outputs: Outputs) -> list[EvalMetric]:
    """Top-1 and, with more than five classes, top-5. Empty unless this looks like a classifier."""
    if not (hasattr(batch.labels, "shape") and holds_numbers(main_output(outputs))):
        return []
    labels, scores = tuple(batch.labels.shape), as_array(main_output(outputs), "the output")
    if same_rows(labels, scores.shape):
        return [] if jnp.issubdtype(scores.dtype, jnp.floating) else [Accuracy()]
    if not scores.ndim or np.prod(labels) != np.prod(scores.shape[:-1]):
        return []
    return [Accuracy(), TopKAccuracy(top_k=5)] if scores.shape[-1] > 5 else [Accuracy()]


def fields(
    member: EvalMetric, batch: Batch, outputs: Outputs, binding: Binding | None = None
) -> tuple[ArrayLike, ArrayLike, dict[str, ArrayLike]]:
    """The labels, the predictions and the keywords for `member.update`."""
    binding = binding or member._binding()
    label_names, output_names, named = _resolve(member, binding, batch, outputs)
    labels = _picked("label_names", label_names, batch.labels) if label_names else batch.labels
    option = f"the member {member.name}" if binding.key else "output_names"
    preds = _picked(option, output_names, named) if output_names else main_output(outputs)
    preds = outputs if _are_its_boxes(member, outputs) else preds
    extras = {"mask": _mask_for(labels, batch.mask), "weight": batch.weight, "group": batch.group}
    if binding.key and not np.ndim(preds):  # One number has no rows to mask or weigh.
        extras = dict.fromkeys(extras)
    if batch.cluster is not None and isinstance(member, Metric) and binding.reads["cluster"]:
        rows = preds if labels is None or binding.of_values else labels
        extras["cluster"] = _clusters_for(rows, batch.cluster)
    for field, key in binding.extras.items():
        extras[field] = key and _picked(f"{member.name}'s {field}", [key], named)
    return _dicts_as_list(labels), _dicts_as_list(preds), extras


def outputs_read(members: Sequence[EvalMetric], outputs: Outputs, *, are_new: bool) -> Outputs:
    """The main output and those that a member reads by name, on the host."""
    main = on_host(main_output(outputs), copy=None if are_new else True)
    if not isinstance(outputs, Mapping):
        return main
    bindings = [member._binding() for member in members]
    names = {name for each in bindings for name in each.resolve((), outputs)[1] or ()}
    names.update(key for each in bindings for key in each.extras.values() if key)
    if any(_are_its_boxes(member, outputs) for member in members):
        names.update(outputs)
    named = {
        name: on_host(outputs[name]) if name in names - {"logits"} else None for name in outputs
    }
    return named | {"logits": main}


def _resolve(
    member: EvalMetric, binding: Binding, batch: Batch, outputs: Outputs
) -> tuple[Names, Names, Entries]:
    """The labels and the predictions that it reads by name, and where the latter are looked up.

    A member of a `Collection` may read an entry of the labels as its predictions or its mask.
    """
    labels, preds = (x if isinstance(x, Mapping) else {} for x in (batch.labels, outputs))
    named = {**labels, **preds} if binding.key or binding.extras else preds
    offered = () if _are_its_boxes(member, labels) else labels
    label_names, output_names = binding.resolve(offered, named if binding.key else preds)
    return (
        label_names if isinstance(batch.labels, Mapping) else None,
        output_names if binding.key or preds else None,
        named,
    )


def _are_its_boxes(member: EvalMetric, given: Outputs) -> bool:
    """Whether it is one dict of padded boxes, which a detector's metric reads whole."""
    reads_boxes = isinstance(getattr(member, "inputs", None), Detections)
    return reads_boxes and isinstance(given, Mapping) and {"boxes", "labels"} <= given.keys()


def _dicts_as_list(given: ArrayLike) -> ArrayLike:
    """A metric gets a dict for each example as it was given, in a list."""
    has_dicts = not holds_numbers(given) and isinstance(next(given.flat, None), Mapping)
    return list(given) if has_dicts else given


def names_of(member: EvalMetric) -> list[str]:
    """The names that the metric reports its values under, which an overridden `get` may choose."""
    with warnings.catch_warnings(action="ignore"):  # Any warning is given when values are read.
        return [name for name, _ in member.get_name_value()]


def _copy_of(metric: EvalMetric) -> EvalMetric:
    try:
        return copy.deepcopy(metric)
    except TypeError as error:
        raise TypeError(
            f"scoring works on copies of the metrics, and {metric!r} cannot be copied ({error}); "
            "keep files, queues and the like outside the metric, or give it a __deepcopy__"
        ) from None


def _defaults_or_error(batch: Batch, outputs: Outputs) -> list[EvalMetric]:
    if metrics := default_metrics(batch, outputs):
        return metrics
    if not holds_numbers(main_output(outputs)):
        raise ValueError(
            "the default metrics are for class ids or scores, and the model's outputs are not "
            'numbers. Pass metrics=, such as "wer", DetectionAP(box_format="xyxy") or '
            "Accuracy(class_names=...)"
        )
    labels = getattr(batch.labels, "shape", None)
    given = f"in a {type(batch.labels).__name__}" if labels is None else tuple(labels)
    raise ValueError(
        "the default metrics take class labels, and class ids or scores with one more axis at the "
        f"end; got labels {given} and outputs {tuple(main_output(outputs).shape)}. Pass metrics=, "
        'such as "mse", Accuracy(threshold=0.5), Accuracy(one_hot=True) or Accuracy(axis=1)'
    )


def _picked(option: str, names: Names, given: Entries) -> ArrayLike:
    try:
        arrays = list(pick(option, names, given).values())
    except KeyError as error:
        raise ValueError(*error.args) from None
    return arrays[0] if len(arrays) == 1 else arrays


def _mask_for(labels: ArrayLike, mask: ArrayLike) -> ArrayLike:
    """Reduce a mask of tokens to fit one label for each sentence, which any token keeps."""
    if mask is None or not getattr(labels, "ndim", 0):
        return mask
    depth, shape = len(squeezed(tuple(labels.shape))) or 1, squeezed(tuple(np.shape(mask)))
    if depth == 1 < len(shape) and labels.shape[0] == np.prod(shape):
        return mask.reshape(-1)  # The labels are flattened, one row's tokens after another's.
    if len(shape) <= depth or shape[0] != labels.shape[0]:
        return mask
    return np.asarray(from_torch(mask, "mask")).any(axis=tuple(range(depth, np.ndim(mask))))


def _clusters_for(data: ArrayLike, ids: ArrayLike) -> ArrayLike:
    """The examples' clusters for the rows of `data`, which may be tokens or the whole batch."""
    rows = np.shape(jax.tree.leaves(data)[0])[:1]
    return ids.repeat(rows[0] // len(ids)) if rows and rows[0] % len(ids) == 0 else ids[0]
