"""Finds the smallest or the fastest model that stays within a budget."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jax.typing import DTypeLike

from metrix._core.registry import MetricLike
from metrix._data.batch import BatchLike, count_examples
from metrix._data.tasks import Task
from metrix._models import ModelLike
from metrix._scoring import Report, compare
from metrix._scoring.report.cells import size
from metrix._scoring.report.report import differences
from metrix._statistics.verdict import Budget, Verdict, check_budget, largest_drop
from metrix._util import checks
from metrix._util import progress as steps
from metrix._util.files import PathLike
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.collect import collect_statistics
from metrix.quant._calibration.observations import Observations
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._kernels.formats import INT8
from metrix.quant._model import Planned, QuantizedModel
from metrix.quant._options import (
    AUTO,
    check_tables,
    given_options,
    observations_of,
    patterns_of,
    scheme_for,
)
from metrix.quant._plan.planning import make_recipe
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.forms import LayerForms
from metrix.quant._search.ladder import Ladder
from metrix.quant._search.parts import Part, have_common_examples

AIMS = ("size", "speed")

_RUNS = 8
_BLOCK_SIZE = 32
# The held-out examples judge a model that kept within each of these shares of the budget in tuning.
_MARGINS = (0.6, 0.85, 1)
# The eighths of the examples for each job. A pass takes many more than a search does.
_CALIBRATING, _TUNING, _JUDGING = (0,), (2, 4), (1, 3, 5, 6, 7)


class BudgetError(ValueError):
    """`tune` found no model whose verdict passes.

    Attributes:
        model: the nearest miss.
        report: its comparison with the float model. The verdict is "fail", or "inconclusive" if
            more examples might let it pass.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> x = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
        >>> try:
        ...     quant.tune(lambda x: x @ weight, None, [(x, x.argmax(1))], max_drop=0.01)
        ... except quant.BudgetError as error:
        ...     print(error.report.verdict())
        inconclusive
    """

    model: QuantizedModel
    report: Report


class _Trial(NamedTuple):
    """`bound` is the largest drop that the interval on the held-out examples is likely to hold."""

    recipe: Recipe
    bound: float
    allowed: float
    speedup: float

    def is_within(self, margin: float = 1) -> bool:
        return self.bound <= margin * self.allowed


def tune(
    model: ModelLike,
    stats: Statistics | PathLike | None = None,
    batches: Iterable[BatchLike] | None = None,
    metrics: MetricLike | None = None,
    *,
    max_drop: Budget,
    metric: str | None = None,
    by: Literal["size", "speed"] = "size",
    weights: DTypeLike = AUTO,
    activations: DTypeLike | None = AUTO,
    embeddings: DTypeLike | None = AUTO,
    block_size: int | None = None,
    symmetric: bool = False,
    smooth: float | str | None = AUTO,
    rounding: str = AUTO,
    method: str | None = None,
    ignore: str | Iterable[str] = (),
    progress: bool = True,
    provider: str | None = None,
    task: Task | None = None,
) -> tuple[QuantizedModel, Report]:
    """Find the smallest mix of 4-bit, 8-bit and float layers whose drop is within `max_drop`.

    The drop is how much worse `metric` is for the quantized model than for `model`. Three eighths
    of the examples are used to search, and the rest to judge. The options from `weights`
    to `ignore` are those of `quantize_model`, and each one that you name narrows the search.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: its statistics, or their file. By default they come from some of the examples.
        batches: batches that can be read several times, such as a list or a loader.
        metrics: as for `metrix.score`.
        max_drop: the budget, in the units of `metric`, or a share of its float value, like "1%".
        metric: the name of the metric that the budget is for. By default it is the first.
            "agreement", "kl_divergence" and "cosine" compare with `model`, and need no labels.
        by: "size", or "speed" to try int8 inputs too and take the model that runs fastest here.
        weights: the only format to try beside float.
        activations: the format of the inputs of every quantized layer, or None for float.
        embeddings: the only format to try for embedding tables, or None to leave them in float.
        block_size: by default, 4-bit weights have blocks of 32 and 8-bit weights have none.
        symmetric: whether to centre the inputs' ranges on zero. It implies int8 inputs.
        smooth: SmoothQuant's strength, or None. By default a layer is smoothed where that helps.
        rounding: by default "gptq" for 4-bit weights, and "nearest" for the others.
        method: how the inputs' ranges are chosen. It implies int8 inputs.
        ignore: layers to leave in float in any case.
        progress: whether to print each step to standard error.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        task: "next_token" or "embedding", as for `metrix.compare`.

    Returns:
        The quantized model, and a report that compares it with `model` on the held-out
        examples. The report's `verdict()` is for this budget, and is a pass.

    Raises:
        BudgetError: if no model passes. It holds the nearest miss.
        TypeError: if `batches` can be read only once, or as for `quantize_model`.
        ValueError: if the examples are too few, if `metric` needs labels that they lack, or as
            for `quantize_model`.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(32, dtype="float32")
        >>> x = np.random.default_rng(0).normal(size=(400, 32)).astype("float32")
        >>> model, batches = lambda x: x @ weight, [(x, x.argmax(axis=1))]
        >>> small, report = quant.tune(model, batches=batches, max_drop=0.1, progress=False)
        >>> small.precisions, report.verdict()
        ({'weight': 'int4'}, 'pass')
    """
    check_budget(max_drop)
    checks.choice("by", by, AIMS)
    if batches is None:
        raise TypeError("tune needs examples; pass them as batches=")
    if isinstance(batches, Iterator):
        raise TypeError(
            "tune reads its batches several times, and an iterator or a generator can be read only "
            "once; pass a list, or an object whose __iter__ starts again"
        )
    source, found = as_quantizable(model, provider), observations_of(stats)
    given = given_options(weights, activations, embeddings, block_size, symmetric, smooth, rounding)
    ignore = patterns_of(ignore)

    with steps.shown(progress, at_once=True):
        found, tuning, judging = _split(source, found, batches, task)
        ladders = _ladders(source, found, given, method, ignore, by)
        note = f"Tuned for {by}, with a drop of at most {max_drop}."
        held_out = sum(map(count_examples, judging))

        def run(recipe: Recipe, part: Part) -> tuple[QuantizedModel, Report, Verdict]:
            planned = Planned.of(source, recipe, found.examples)
            planned.check_summary = ""  # The report says more than the check would.
            report = compare(source, quantized := QuantizedModel(planned), part, metrics, task=task)
            return quantized, report, report.verdict(max_drop, metric)

        def trial(recipe: Recipe) -> _Trial:
            _, report, verdict = run(recipe, tuning)
            difference = differences(report)[verdict.metric]
            bound = largest_drop(difference, held_out / report.num_examples)
            steps.step(f"tuning, at {_size(report)}: {verdict.metric} may be worse by {bound:.3g}")
            return _Trial(recipe, bound, verdict.max_drop, report.speedup)

        def search(ladder: Ladder) -> list[_Trial]:
            trials: dict[int, _Trial] = {}

            def passes(rung: int) -> bool:
                trials[rung] = trial(ladder.recipe(rung, note))
                return trials[rung].is_within()

            ladder.search(passes, _RUNS)
            return _finalists([trials[rung] for rung in sorted(trials)])

        # The finalists are judged in a fixed order, and the first that doesn't pass ends it. A
        # false pass is then no likelier than for one model alone. This is a fixed-sequence test.
        judged: list[tuple[QuantizedModel, Report, Verdict]] = []
        for each in max(map(search, ladders), key=lambda it: (it[-1].is_within(), it[-1].speedup)):
            _, report, verdict = result = run(each.recipe, judging)
            steps.step(f"held out, at {_size(report)}: {verdict.reason}")
            judged = [result] if verdict or not judged else judged
            if not verdict:
                break

    quantized, report, verdict = judged[0]
    summary = quantized.plan._recipe.summary
    notes = (f"Tuned on other examples than these: {summary}.", *report.notes)
    report = dataclasses.replace(report, notes=notes, _tuned_for=verdict)
    if not verdict:
        error = BudgetError(_miss(summary, verdict, report.num_examples))
        error.model, error.report = quantized, report
        raise error
    return quantized, report


def _size(report: Report) -> str:
    return size(report.weight_bytes.candidate or 0)


def _split(
    source: Quantizable, found: Observations | None, batches: Iterable[BatchLike], task: Task | None
) -> tuple[Observations, Part, Part]:
    """Statistics with examples, and the examples to tune and to judge on, none of them shared.

    GPTQ does far better on the examples that it rounds for than on any others.
    """
    is_apart = found and found.examples and not have_common_examples(found.examples, batches)
    eighths = [_CALIBRATING + _TUNING] if is_apart else [_CALIBRATING, _TUNING]
    *parts, judging = (Part(batches, each) for each in (*eighths, _JUDGING))
    if any(next(iter(part), None) is None for part in (*parts, judging)):
        raise ValueError(
            "there are too few distinct examples to tune on some and judge on others, or batches "
            "can be read only once; pass a list of more"
        )
    if not (found and is_apart):
        steps.step("calibrating on an eighth of the examples")
        own = collect_statistics(source, parts[0], task=task)._found
        found = found._replace(examples=own.examples) if found else own
    return found, parts[-1], judging


def _ladders(
    source: Quantizable,
    found: Observations,
    given: Mapping[str, Any],
    method: str | None,
    ignore: Sequence[str],
    by: str,
) -> list[Ladder]:
    """One for each format of inputs that is worth trying."""
    if "activations" in given:
        inputs = [given["activations"]]
    elif method or "symmetric" in given:
        inputs = [INT8.name]
    else:
        inputs = [None, INT8.name] if by == "speed" else [None]
    # A smoothed input has the range of its extremes, so another method rules smoothing out.
    unsmoothed = {"smooth": None} if method not in (None, "minmax", "dynamic") else {}
    batch, ladders = found.examples[0], list[Ladder]()
    is_too_short = 0 < max(it.terms for it in found.model.layers) < _BLOCK_SIZE
    blocks: dict[str, Any] = {} if is_too_short else {"block_size": _BLOCK_SIZE}
    for activations in inputs:
        schemes = []
        for weights in [given["weights"]] if "weights" in given else ["int8", "int4", "uint4"]:
            options = {"weights": weights, "embeddings": weights, "activations": activations}
            if Scheme.of(weights=weights).weights.bits < 8:
                options |= {"rounding": "gptq"} | blocks
            schemes.append(scheme_for(options | dict(given), method, found, None))
        if not ladders:  # This raises for the user's own faults, which `LayerForms` passes over.
            source = source.with_scheme(schemes[0])
            check_tables(make_recipe(source, found, "minmax", ignore, batch.inputs), given)
        forms = LayerForms(source, found, ignore, batch.inputs, method or "percentile", batch)
        # With quantized inputs, 4-bit weights only slow a product down.
        tried = schemes[:1] if activations and by == "speed" else schemes
        choices = [forms.smoothed(each, unsmoothed | dict(given)) for each in tried]
        ladders += [Ladder(forms, choices)] if any(choices) else []
    return ladders


def _finalists(trials: list[_Trial]) -> list[_Trial]:
    """The safest first, from `trials` that have the smallest first. If none passes, the nearest."""
    passing = [it for it in trials if it.is_within()] or trials[-1:]
    places = {
        next((at for at, it in enumerate(passing) if it.is_within(margin)), len(passing) - 1)
        for margin in _MARGINS
    }
    return [passing[at] for at in sorted(places, reverse=True)]


def _miss(summary: str, verdict: Verdict, examples: int) -> str:
    nearest = f"In the nearest miss, with {summary}, {verdict.reason}"
    if verdict == "fail":
        return f"the budget can't be met. {nearest} Allow a larger max_drop="
    more = "more examples"
    if verdict.more_examples:
        more = f"about {verdict.more_examples * 8 // len(_JUDGING):,} more examples in all"
    return (
        f"the {examples:,} held-out examples, about five eighths of all, are too few to show that "
        f"the budget is met. {nearest} Give {more}, or allow a larger max_drop="
    )
