"""Checks a metric against each rule that applies to it, on examples that Hypothesis makes."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import TypeAlias

import hypothesis
import numpy as np
from hypothesis import strategies as st

from metrix._core import plain
from metrix._core.base import EvalMetric, leaves
from metrix._core.metric import Metric
from metrix._core.registry import MetricLike, create
from metrix._util.typing import ArrayLike, Value
from metrix.testing import _laws, _state_laws
from metrix.testing._strategies import Batches, batches_for
from metrix.testing._trial import Sample, Trial

Law: TypeAlias = Callable[[Trial], None]
Reference: TypeAlias = Callable[[ArrayLike, ArrayLike], Value | dict[str, Value]]


def check_metric(
    metric: MetricLike,
    batches: Batches | None = None,
    *,
    reference: Reference | None = None,
    max_examples: int = 25,
    tolerance: float = 2e-6,
) -> None:
    """Raise `AssertionError`, with a small counter-example, if a metric breaks a rule.

    Batching and order must not matter, and the window and the global value must keep apart. A mask
    must equal dropping rows, and whole weights repeating them, if `update` takes those. Totals must
    survive long runs. A state must merge in any order, and keep its shape and type under `scan`.

    Args:
        metric: an instance, which is not changed, or anything else that `create` takes.
        batches: a strategy for `(labels, preds)`, with rows along the first axis; by default
            `batches_for(metric)`. Group ids are added if the metric needs them.
        reference: the right value of one batch, from its labels and predictions in float64. For a
            metric with several values, a dict of them by name.
        max_examples: how many are tried for each rule. They are the same in every run.
        tolerance: how far two values may differ, relative to their size or near zero.

    Raises:
        AssertionError: if a rule is broken. It names the rule and shows the batches.

    Example:
        >>> check_metric("mae", reference=lambda y, p: abs(p - y).mean(), max_examples=2)
    """
    blank = copy.deepcopy(create(metric))
    blank.reset()
    laws = _laws_for(blank)
    if reference is not None:
        laws.insert(0, functools.partial(_matches, reference))
    for law in laws:
        count = 1 if law is _state_laws.stable_state else max_examples
        _run(law, blank, batches_for(blank) if batches is None else batches, count, tolerance)


def _laws_for(metric: EvalMetric) -> list[Law]:
    laws: list[Law] = [_laws.batching, _laws.windows, _laws.wide_attributes]
    for keyword, law in (("mask", _laws.masking), ("weight", _laws.weighting)):
        if all(plain.takes(type(member).update, keyword) for member in leaves(metric)):
            laws.append(law)
    if any(isinstance(member, Metric) for member in leaves(metric)):
        laws.append(_laws.either_precision)
    try:
        metric.init()
    except TypeError:
        return laws
    return [*laws, _state_laws.stable_state, _state_laws.merging, _state_laws.long_runs]


def _matches(reference: Reference, trial: Trial) -> None:
    labels, preds = (
        x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x
        for x in (trial.sample.labels, trial.sample.preds)
    )
    wanted = reference(labels, preds)
    named = wanted if isinstance(wanted, dict) else {trial.metric.name: wanted}
    trial.expect(trial.values(trial.sample), named, "it differs from the reference")


def _run(law: Law, metric: EvalMetric, batches: Batches, count: int, tolerance: float) -> None:
    counts = [getattr(member, "_num_groups", None) for member in leaves(metric)]
    num_groups = min(filter(None, counts), default=None)

    def test(data: st.DataObject) -> None:
        labels, preds = data.draw(batches)
        sample = Sample(None if labels is None else np.asarray(labels), np.asarray(preds))
        if num_groups is not None:
            ids = data.draw(st.tuples(*[st.integers(0, num_groups - 1)] * len(sample)))
            sample = sample.but(group=np.array(ids, np.int32))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            law(Trial(metric, sample, data, tolerance))

    hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )(hypothesis.given(st.data())(test))()
