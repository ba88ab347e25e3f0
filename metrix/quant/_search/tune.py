"""Quantizes as much of a model as an accuracy budget allows."""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from metrix._core.registry import MetricLike
from metrix._data.batch import Batch, BatchLike
from metrix._data.tasks import Task, task_batches
from metrix._models import ModelLike
from metrix._scoring import Report, compare
from metrix._scoring.layers import FirstExamples
from metrix._statistics.verdict import Budget, allowed_drop, check_budget
from metrix._util.files import PathLike
from metrix._util.messages import warn
from metrix._util.text import listing, printable
from metrix._util.trees import copied
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.ranges import METHODS
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._model import QuantizedModel
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.planning import make_recipe
from metrix.quant._quantize import observations_of, quantize_model
from metrix.quant._search.halves import Half
from metrix.quant._search.layers import fewest, without
from metrix.quant._search.objective import Objective
from metrix.quant._search.probe import LayerProbe

_SAMPLE = 128  # The error of the outputs is measured on this many examples.


def tune(
    model: ModelLike,
    stats: Statistics | PathLike,
    batches: Iterable[BatchLike],
    metrics: MetricLike | None = None,
    *,
    max_drop: Budget,
    metric: str | None = None,
    ignore: str | Iterable[str] = (),
    progress: bool = True,
    provider: str | None = None,
    task: Task | None = None,
) -> tuple[QuantizedModel, Report]:
    """Pick a range method, and return few layers to float, until the drop is within `max_drop`.

    The drop is how much worse `metric` is for the quantized model than for `model`. Half of the
    examples are used to tune, and the other half to judge the result. A `RuntimeWarning` says if
    the budget was not met.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: its statistics, or their file.
        batches: batches that can be read several times, such as a list or a loader.
        metrics: as for `metrix.score`.
        max_drop: the budget, in the units of `metric`, or a share of its float value, like "1%".
        metric: the name of the metric that the budget is for. By default it is the first.
            "agreement", "kl_divergence" and "cosine" compare with `model`, and need no labels.
        ignore: layers to leave in float in any case, as for `quantize_model`.
        progress: whether to print each step to standard error.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        task: "next_token" or "embedding", as for `metrix.compare`.

    Returns:
        The quantized model, and a report that compares it with `model` on the second half of the
        examples. The report's `verdict()` is for this budget.

    Raises:
        TypeError: if `batches` can be read only once, or as for `quantize_model`.
        ValueError: if the examples are too few, if `metric` needs labels that they lack, or as
            for `quantize_model`.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
        >>> model, batches = lambda x: x @ weight, [(x, x.argmax(axis=1))]
        >>> stats = quant.collect_statistics(model, batches)
        >>> int8, report = quant.tune(model, stats, batches, max_drop=0.1, progress=False)
        >>> int8.precisions, report.verdict()
        ({'weight': 'int8'}, 'pass')
    """
    check_budget(max_drop)
    if isinstance(batches, Iterator):
        raise TypeError(
            "tune reads its batches several times, and an iterator or a generator can be read only "
            "once; pass a list, or an object whose __iter__ starts again"
        )
    source = as_quantizable(model, provider)
    if (statistics := observations_of(stats)) is None:
        raise TypeError("tune needs statistics; get them from collect_statistics(model, batches)")
    tuning, judging = Half(batches, 0), Half(batches, 1)
    if next(iter(judging), None) is None or next(iter(tuning), None) is None:
        raise ValueError(
            "there are too few distinct examples to tune on some and judge on others, or batches "
            "can be read only once; pass a list of more"
        )
    ignore = ignore if isinstance(ignore, str) else tuple(ignore)
    say = _say if progress else lambda _: None

    compiled = source.compiled()

    def read() -> Iterator[Batch]:
        return task_batches(
            tuning, task, lambda batch: compiled(copied(batch.inputs)), [source.model]
        )

    sample = FirstExamples(_SAMPLE).fill(read())
    inputs = sample.batches[0].inputs
    plans = {m: make_recipe(source, statistics, m, ignore, inputs) for m in METHODS}
    judge = Objective(compiled, read, metrics, metric, task)
    say(f"float: {judge.name} {judge.baseline:.4g} on the half of the examples that tunes")
    budget = allowed_drop(max_drop, judge.name, judge.baseline)

    first = LayerProbe(source, plans[METHODS[0]].ranges, sample, judge.members)
    snr_db = {}
    for method, plan in plans.items():
        snr_db[method] = first.measure(plan.ranges)
        say(f"{method} ranges: {snr_db[method]:.1f} dB of signal to noise")
    methods = _ranked(snr_db)[::-1]

    @functools.cache
    def drop(method: str, in_float: frozenset[str]) -> float:
        found = judge.drop(source.trial(without(plans[method].ranges, in_float)))
        say(f"{method} ranges, {len(in_float)} back in float: {judge.name} is worse by {found:.3g}")
        return found

    chosen: frozenset[str] = frozenset()
    method = next((each for each in methods if drop(each, chosen) <= budget), methods[0])
    probe = LayerProbe(source, plans[method].ranges, sample, judge.members)
    if drop(method, chosen) > budget:
        for index, name in enumerate(probe.names, 1):
            say(f"layer {index} of {len(probe.names)}, {name}: {probe.alone(name):.1f} dB")
        # The least harmful layer is never returned to float, so that something is quantized.
        chosen = fewest(_ranked(probe.snr_db)[:-1], functools.partial(drop, method), budget)
    probe.in_float = chosen

    plan = plans[method].in_float(chosen, f"tuned for a drop of at most {budget:g}")
    quantized = quantize_model(source, plan=Plan(plan))
    say("judging on the other half")
    report = compare(source, quantized, judging, metrics, task=task)
    verdict = report.verdict(max_drop, judge.name)

    names = [name for name in probe.names if name in chosen]
    notes = [
        f"Tuned on other examples than these: {method} ranges, with {len(names)} of "
        f"{len(probe.names)} layers back in float{': ' + listing(names) if names else ''}."
    ]
    if drop(method, chosen) > budget:
        notes.append(
            f"The budget of {budget:g} can't be met with any layer in int8: in tuning, "
            f"{judge.name} dropped by {drop(method, chosen):.3g} at best."
        )
    elif verdict == "fail":
        notes.append(f"The budget was met in tuning, but not on the rest: {verdict.reason}")
    for note in notes[1:]:
        warn(printable(note))
    notes += report.notes
    found = dataclasses.replace(report, notes=tuple(notes), _layers=probe, _tuned_for=verdict)
    return quantized, found


def _ranked(snr_db: dict[str, float]) -> list[str]:
    """The names in order of signal-to-noise ratio, with the noisiest first."""
    return sorted(snr_db, key=lambda name: np.nan_to_num(snr_db[name], nan=-math.inf))


def _say(line: str) -> None:
    print(f"tune: {printable(line)}", file=sys.stderr, flush=True)
