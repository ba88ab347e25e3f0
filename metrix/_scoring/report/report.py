"""The result of `compare`, and its forms as text, JSON, HTML and Markdown."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from metrix._scoring.damage import Example, Slice, Token
from metrix._scoring.layers import LayerErrors
from metrix._scoring.report import markdown
from metrix._scoring.report.cells import FIGURE_TITLES, HEADINGS, Fact, figure, ratio, rows, size
from metrix._scoring.report.page import page
from metrix._scoring.report.sections import damage
from metrix._statistics.proportions import LEVEL
from metrix._statistics.verdict import Budget, Difference, Verdict, choose_metric, judge
from metrix._util.files import PathLike, written
from metrix._util.text import printable, rate, table

FORMAT, VERSION = "metrix.report", 1
DEFAULT_MAX_DROP = 0.01
UNCLEAR = "no clear difference"
_SHOWN, _PRINTED = 10, 3  # So many of the worst are on a page, and in a terminal.

T = TypeVar("T")


class Pair(NamedTuple, Generic[T]):
    baseline: T
    candidate: T


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """The result of `compare`: two models on the same examples. It prints as a table.

    Attributes:
        metrics: a `Difference` for each metric's name.
        num_examples: the rows that were compared. Masked ones don't count.
        agreement: the share of top-1 answers that are the same; None without classes.
        kl_divergence: the mean KL(baseline || candidate) in nats; None without class scores.
        kl_median: the median of that divergence over the examples, or over their tokens. It and
            the percentiles are right to within 0.6%.
        kl_p99: its 99th percentile.
        kl_p999: its 99.9th percentile.
        kl_max: its maximum.
        estimates: the names of those attributes that are estimates, since the baseline is a
            language model's record.
        flips: the share of top-1 answers that went from right to wrong or back; None unless the
            labels are class ids.
        probability_change: the mean change in the probability of the label; likewise.
        worst: up to 20 examples that lost most, worst first. Each has its `index` in the stream,
            its `loss`, and if known, its text or file as `name`.
        worst_tokens: the same for a language model's tokens. Each has the `index` of its example,
            its `position`, `loss`, `text` and `context`, and both models' `probabilities`.
        loss_by: under "class", "group" and "position", slices with their `name`, `count`, mean
            `loss` and its `interval`. Classes and groups come worst first, up to 20 of each.
        loss_unit: what those losses are: the rise in the label's negative log-probability, or
            without labels, the KL divergence, or for embeddings, 1 less the cosine.
        provenance: the models, the data and the versions, in words and hashes.
        cosine: the mean cosine of the two models' embeddings; None if a metric reads the
            outputs as something else.
        intervals: the 95% interval of each of "agreement", "kl_divergence" and "cosine" that was
            measured.
        num_tokens: the tokens that were predicted; None unless the task was "next_token".
        snr_db: the power of the baseline's outputs over that of the candidate's error.
        logit_snr_db: the same for logits less each row's mean, since adding a constant to a row
            changes no probability; None without logits. Both are poor guides to accuracy.
        speedup_is_significant: whether `speedup` is further from 1 than timing noise explains:
            the times differ by Student's test at 99%, and by 2 ms in all.
        examples_per_second: of each model alone, less compilation and data loading.
        warm_up_seconds: spent in the first call on each shape of batch, where JAX compiles.
        weight_bytes: None for a model whose weights can't be found.
        notes: what else a reader should know, such as the choices that `tune` made.

    >>> import metrix
    >>> report = metrix.compare(np.abs, np.negative, [np.eye(2)])
    >>> report.num_examples, report.agreement, round(report.snr_db)
    (2, 0.0, -6)
    """

    metrics: dict[str, Difference]
    num_examples: int
    agreement: float | None
    kl_divergence: float | None
    snr_db: float | None
    logit_snr_db: float | None
    speedup_is_significant: bool
    examples_per_second: Pair[float]
    warm_up_seconds: Pair[float]
    weight_bytes: Pair[int | None]
    notes: tuple[str, ...] = ()
    kl_median: float | None = None
    kl_p99: float | None = None
    cosine: float | None = None
    intervals: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    num_tokens: int | None = None
    kl_p999: float | None = None
    kl_max: float | None = None
    estimates: tuple[str, ...] = ()
    flips: float | None = None
    probability_change: float | None = None
    worst: tuple[Example, ...] = ()
    worst_tokens: tuple[Token, ...] = ()
    loss_by: dict[str, tuple[Slice, ...]] = dataclasses.field(default_factory=dict)
    loss_unit: str | None = None
    provenance: dict[str, str] = dataclasses.field(default_factory=dict)
    _figures: dict[str, Difference] = dataclasses.field(default_factory=dict, repr=False)
    _layers: LayerErrors | None = dataclasses.field(default=None, repr=False)
    _tuned_for: Verdict | None = dataclasses.field(default=None, repr=False)

    @property
    def speedup(self) -> float:
        """How many times as fast the candidate ran; below 1, it was slower."""
        return self.examples_per_second.candidate / self.examples_per_second.baseline

    def verdict(self, max_drop: Budget | None = None, metric: str | None = None) -> Verdict:
        """Judge whether a metric gets worse by no more than `max_drop`.

        Args:
            max_drop: in the metric's own units, or a share of the baseline's value, such as "1%".
                The default is 0.01, or the one that `tune` had.
            metric: a name in `metrics`, or one that needs no labels: "agreement", "cosine" (which
                drop from 1) or "kl_divergence" (which rises from 0). The default is the first
                metric, the cosine for embeddings, or the one that `tune` had.

        Returns:
            "pass" if the whole 95% interval is within `max_drop`, "fail" if none of it is, and
            otherwise "inconclusive". Only a pass is true in an `if`.

        Raises:
            ValueError: if there is no such metric, it has several values or no better direction,
                or `max_drop` is negative or a share of zero.
        """
        return judged(self, max_drop, metric)

    def to_json(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The report as strict JSON, in which numbers that are not finite are null.

        Args:
            path: if given, the text is also written there.
            max_drop: as for `verdict`. With this or `metric`, the JSON holds a verdict.
            metric: as for `verdict`.
        """
        return json_text(content(self, self._verdict_if_asked(max_drop, metric)), path)

    def to_html(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The report as the text of one self-contained page.

        For a candidate that metrix quantized, the page shows each layer's error and inputs, which
        takes two runs of the float model on a few of the examples.

        Args:
            path: if given, the page is also written there.
            max_drop: as for `verdict`.
            metric: as for `verdict`.
        """
        if (verdict := self._verdict_if_asked(max_drop, metric)) is None:
            with contextlib.suppress(ValueError):  # There may be no metric to judge by default.
                verdict = self.verdict()
        sections = {
            "extent": extent(self),
            "verdict": verdict,
            "notes": self.notes,
            "rows": list(rows(self.metrics)),
            "facts": list(self._facts()),
            "damage": {"": list(damage(self, _SHOWN))},
            "provenance": self.provenance,
        }
        return written(page(self._layers, **sections), path)

    def to_markdown(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The report as Markdown, for a model card or a pull request.

        Args:
            path: if given, the text is also written there.
            max_drop: as for `verdict`. With this or `metric`, the text holds a verdict.
            metric: as for `verdict`.
        """
        verdict = self._verdict_if_asked(max_drop, metric)
        sentences = [*([] if verdict is None else [f"{verdict}: {verdict.reason}"]), *self.notes]
        facts = [["figure", "value", ""], *map(list, self._facts())]
        tables = [*map(markdown.table, self._metric_table()), markdown.table(facts, is_prose=True)]
        details = {"Where the damage is": damage(self, _SHOWN)}
        return written(
            markdown.document(extent(self), sentences, tables, details, self.provenance), path
        )

    def __str__(self) -> str:
        parts = [extent(self), *(table(x, of_numbers=True) for x in self._metric_table())]
        parts.append(table([(x.name, f"{x.value} ({x.detail})") for x in self._facts()]))
        # Without names, a few indices are of use only to a program, which has `worst`.
        shown = (
            x for x in damage(self, _PRINTED) if x.is_prose or x.rows[0][0] in ("group", "position")
        )
        parts += (table(each.rows, of_numbers=not each.is_prose) for each in shown)
        tuned = self._tuned_for
        closing = [*self.notes, *([] if tuned is None else [f"{tuned}: {tuned.reason}"])]
        return "\n\n".join([*parts, "\n".join(map(printable, closing))]).rstrip()

    def _verdict_if_asked(self, max_drop: Budget | None, metric: str | None) -> Verdict | None:
        is_asked = max_drop is not None or metric is not None
        return self.verdict(max_drop, metric) if is_asked else self._tuned_for

    def _metric_table(self) -> Iterator[list[tuple[str, ...]]]:
        """The metrics' table less its empty columns, if there are metrics."""
        if self.metrics:
            columns = zip(HEADINGS, *(cells for cells, _ in rows(self.metrics)), strict=True)
            yield list(zip(*(column for column in columns if any(column[1:])), strict=True))

    def _facts(self) -> Iterator[Fact]:
        for name, difference in self._figures.items():
            low, high = (figure(name, end) for end in self.intervals[name])
            title, meaning = FIGURE_TITLES[name]
            detail = f"{meaning}; 95% interval {low} to {high}"
            yield Fact(title, figure(name, difference.candidate), detail)
            if name == "kl_divergence":
                tail = f"99th percentile {self.kl_p99:.3g}, 99.9th {self.kl_p999:.3g}"
                yield Fact("median KL", f"{self.kl_median:.3g}", f"{tail}, most {self.kl_max:.3g}")
        if self.flips is not None:
            yield Fact("flips", f"{self.flips:.2%}", "of answers went from right to wrong, or back")
            change = f"{self.probability_change:+.2%}"
            yield Fact("label's probability", change, "in points, on average")
        if self.snr_db is not None:
            detail = "the outputs are equal" if self.snr_db == math.inf else "of the outputs"
            snr_db = self.snr_db
            if self.logit_snr_db is not None and snr_db != math.inf:
                detail = f"of logits less each row's mean; {snr_db:.1f} dB of the raw outputs"
                snr_db = self.logit_snr_db
            yield Fact("signal to noise", f"{snr_db:.1f} dB", detail)
        if change := size_change(self):
            yield Fact("weights", change, " to ".join(map(size, self.weight_bytes)))
        if change := speed_change(self):
            rates = " to ".join(map(rate, self.examples_per_second))
            yield Fact("candidate speed", change, f"{rates} examples/s")
        if math.isfinite((warm_up := self.warm_up_seconds).candidate):
            yield Fact(
                "warm-up", f"{warm_up.candidate:.2f} s", f"baseline {warm_up.baseline:.2f} s"
            )


def differences(report: Report) -> dict[str, Difference]:
    """All that can be judged. A metric of the user's hides a figure of the same name."""
    return report.metrics | report._figures | report.metrics


def judged(report: Report, max_drop: Budget | None, metric: str | None, among: int = 1) -> Verdict:
    """`Report.verdict`, for one among several candidates."""
    tuned, found = report._tuned_for, differences(report)
    if max_drop is None:
        max_drop = DEFAULT_MAX_DROP if tuned is None else tuned.max_drop
    if metric is None and tuned is not None:
        metric = tuned.metric
    directions = {name: (it.delta, it.higher_is_better) for name, it in report.metrics.items()}
    name = choose_metric(directions, found, metric)
    return judge(name, found[name], report.num_examples, max_drop, among)


def extent(report: Report) -> str:
    tokens = "" if report.num_tokens is None else f", {report.num_tokens:,} tokens"
    return f"{report.num_examples:,} examples{tokens}"


def speed_change(report: Report) -> str:
    """How the candidate's speed compares, as far as the timings show."""
    if not math.isfinite(report.speedup):
        return ""
    change = ratio(report.speedup, "faster", "slower", "the same")
    return change if report.speedup_is_significant else UNCLEAR


def size_change(report: Report) -> str:
    before, after = report.weight_bytes
    return ratio(before / after, "smaller", "larger", "the same size") if before and after else ""


def content(report: Report, verdict: Verdict | None) -> dict[str, object]:
    """What the report's JSON holds."""
    verdict = report._tuned_for if verdict is None else verdict
    return {
        "format": FORMAT,
        "version": VERSION,
        "confidence": LEVEL,
        "verdict": None if verdict is None else {"outcome": str(verdict), **vars(verdict)},
        "speedup": report.speedup,
        **jsonable(report),
    }


def json_text(fields: dict[str, object], path: PathLike | None = None) -> str:
    return written(json.dumps(jsonable(fields), indent=2, allow_nan=False) + "\n", path)


def jsonable(value: object) -> Any:
    """`value` in JSON's own types, without private fields."""
    if isinstance(value, Report | Difference | Example | Token | Slice):
        value = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    elif isinstance(value, Pair):
        value = value._asdict()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: jsonable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
