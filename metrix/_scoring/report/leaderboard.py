"""Several candidates in order of quality, as the cells that the terminal and the page both show."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from metrix._scoring.report import markdown
from metrix._scoring.report.cells import FIGURE_TITLES, figure, size
from metrix._scoring.report.charts import Point, Scatter
from metrix._scoring.report.page import page
from metrix._scoring.report.report import (
    UNCLEAR,
    Report,
    differences,
    extent,
    judged,
    size_change,
    speed_change,
)
from metrix._scoring.report.sections import Section, damage
from metrix._statistics.verdict import Budget, Difference, candidate_interval
from metrix._util.text import interval, number, printable, rate, table

_SHOWN = 5  # So many of each candidate's worst examples are listed.
_COSTS = (
    ("weight_bytes", "size of the weights", size),
    ("examples_per_second", "examples per second", rate),
)


class Column(NamedTuple):
    """A heading, the baseline's cell, and each candidate's cell in order of rank."""

    heading: str
    baseline: str
    cells: list[str]


class Leaderboard:
    """Orders `reports` by the metric that is judged, or without verdicts, by the first there is.

    Attributes:
        verdicts: by name, if `max_drop`, `metric` or `must_judge` asks for them.
        quality: the name of that metric, or None if only the noise in the outputs was measured.
        reports: the reports by name, with the best quality first.
    """

    def __init__(
        self,
        reports: Mapping[str, Report],
        max_drop: Budget | None = None,
        metric: str | None = None,
        must_judge: bool = False,
    ) -> None:
        asked = reports if must_judge or max_drop is not None or metric is not None else {}
        self.verdicts = {x: judged(it, max_drop, metric, len(asked)) for x, it in asked.items()}
        self._first = next(iter(reports.values()))
        usable = [verdict.metric for verdict in self.verdicts.values()] or [
            name
            for name in differences(self._first)
            if all(_can_rank(differences(report)[name]) for report in reports.values())
        ]
        self.quality = next(iter(usable), None)
        self.reports = dict(sorted(reports.items(), key=lambda item: self._drop(item[1])))

    @property
    def passing(self) -> list[str]:
        return [name for name in self.reports if self.verdicts.get(name) == "pass"]

    def unmeasured(self, by: str) -> list[str]:
        """The passing candidates whose unknown size or speed stands in the way of a choice."""
        unknown = [name for name in self.passing if math.isnan(self._cost(name, by))]
        return unknown if len(self.passing) > 1 else []

    def best(self, by: str) -> str | None:
        """The smallest or the fastest that passes. Of equals, it is the one of better quality."""
        if self.unmeasured(by):
            return None
        return min(self.passing, key=lambda name: self._cost(name, by), default=None)

    @property
    def outcome(self) -> str | None:
        """The best of the verdicts."""
        found = self.verdicts.values()
        return next((x for x in ("pass", "inconclusive", "fail") if x in found), None)

    def columns(self) -> list[Column]:
        return [column for column in self._columns() if any(column.cells)]

    def conclusions(self) -> list[str]:
        """Sentences on which candidates to choose; none without verdicts."""
        if not self.verdicts:
            return []
        verdict = next(iter(self.verdicts.values()))
        budget = f"{verdict.metric} at most {verdict.max_drop:.4g} worse"
        found = [f"{len(self.passing)} of {len(self.reports)} pass, with {budget}."]
        choices = ("size", "Smallest", size_change), ("speed", "Fastest", speed_change)
        for by, word, compared in choices:
            name = self.best(by)
            if name is not None and (change := compared(self.reports[name])) not in ("", UNCLEAR):
                found.append(f"{word} that passes: {name} (against the baseline: {change}).")
        unsettled = [name for name in self.reports if self.verdicts[name] == "inconclusive"]
        return found + [f"{name}: {self.verdicts[name].reason}" for name in unsettled]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self.reports.values() for note in each.notes))

    def to_html(self) -> str:
        # A wide table scrolls, and the verdicts should stay in view.
        columns = sorted(self.columns(), key=lambda column: column.heading != "verdict")
        return page(
            board=self,
            extent=extent(self._first),
            notes=self.notes,
            columns=columns,
            damage=self._damage(),
            provenance=self._provenance(),
        )

    def to_markdown(self) -> str:
        sentences, tables = [*self.conclusions(), *self.notes], [markdown.table(self._rows())]
        details = {f"Where {name} loses": each for name, each in self._damage().items()}
        return markdown.document(
            extent(self._first), sentences, tables, details, self._provenance()
        )

    def _damage(self) -> dict[str, list[Section]]:
        return {name: list(damage(each, _SHOWN)) for name, each in self.reports.items()}

    def _provenance(self) -> dict[str, str]:
        """That of the reports, with a line for each candidate."""
        found: dict[str, str] = {}
        for key in self._first.provenance:
            each = {name: report.provenance[key] for name, report in self.reports.items()}
            # A later run may have imported more libraries.
            own = {f"{key} {name}": text for name, text in each.items()}
            found |= own if key == "candidate" else {key: max(each.values(), key=len)}
        return found

    def _rows(self) -> list[tuple[str, ...]]:
        columns = [Column("", "baseline", list(self.reports)), *self.columns()]
        return list(zip(*([it.heading, it.baseline, *it.cells] for it in columns), strict=True))

    def charts(self) -> Iterator[Scatter]:
        """Quality against size and against speed, for the models of which both are known."""
        first, reports, quality = self._first, self.reports.values(), str(self.quality)
        title = quality if quality in first.metrics else FIGURE_TITLES[quality][0]
        base = differences(first)[quality]
        points = [Point("baseline", "baseline", *[base.baseline] * 3)]
        for rank, (name, report) in enumerate(self.reports.items(), 1):
            found, kind = differences(report)[quality], str(self.verdicts.get(name, ""))
            points.append(Point(str(rank), kind, found.candidate, *candidate_interval(found)))
        drop = next((verdict.max_drop for verdict in self.verdicts.values()), math.nan)
        limit = base.baseline + (-drop if base.higher_is_better else drop)
        for field, axis, show in _COSTS:
            costs = getattr(first, field).baseline, *(getattr(x, field).candidate for x in reports)
            pairs = zip(points, costs, strict=True)
            placed = [(it, cost) for it, cost in pairs if cost and math.isfinite(cost + it.value)]
            if placed:
                yield Scatter(f"{title} against {axis}", placed, show, limit, base.higher_is_better)

    def __str__(self) -> str:
        sentences = ("\n".join(map(printable, each)) for each in (self.notes, self.conclusions()))
        parts = extent(self._first), table(self._rows(), of_numbers=True), *sentences
        return "\n\n".join(filter(None, parts))

    def _columns(self) -> Iterator[Column]:
        first, reports = self._first, self.reports.values()
        for name, difference in differences(first).items():
            if np.ndim(difference.delta):  # An array of values doesn't fit in a cell.
                continue
            found = [differences(report)[name] for report in reports]
            if name in first.metrics:
                values = [number(x.candidate) for x in found]
                yield Column(name, number(difference.baseline), values)
                intervals = [interval(x.interval, "+") for x in found]
                heading = "95% interval of change"
            else:
                yield Column(FIGURE_TITLES[name][0], "", [figure(name, x.candidate) for x in found])
                ends = ([figure(name, end) for end in candidate_interval(x)] for x in found)
                intervals = [f"[{low}, {high}]" for low, high in ends]
                heading = "95% interval"
            if name == self.quality:
                yield Column(heading, "", intervals)
            if name == "kl_divergence" and first.num_tokens is not None:
                yield Column("median KL", "", [f"{each.kl_median:.3g}" for each in reports])
                yield Column("99% KL", "", [f"{each.kl_p99:.3g}" for each in reports])
        if self.quality is None and first.snr_db is not None:
            yield Column("signal to noise", "", [f"{each.snr_db:.1f} dB" for each in reports])
        if any(each.weight_bytes.candidate for each in reports):
            sizes = [size(each.weight_bytes.candidate) for each in reports]
            yield Column("weights", size(first.weight_bytes.baseline), sizes)
        rates = [rate(each.examples_per_second.candidate) for each in reports]
        if math.isfinite(first.warm_up_seconds.baseline):  # Saved predictions have no times.
            yield Column("examples/s", rate(first.examples_per_second.baseline), rates)
        yield Column("speed", "", [speed_change(each) for each in reports])
        yield Column("verdict", "", [str(self.verdicts.get(name, "")) for name in self.reports])

    def _drop(self, report: Report) -> float:
        if self.quality is None:
            drop = -(report.snr_db or 0)
        else:
            difference = differences(report)[self.quality]
            drop = -difference.delta if difference.higher_is_better else difference.delta
        return math.inf if math.isnan(drop) else drop

    def _cost(self, name: str, by: str) -> float:
        report = self.reports[name]
        if by == "speed":
            return -report.examples_per_second.candidate
        return math.nan if report.weight_bytes.candidate is None else report.weight_bytes.candidate


def _can_rank(difference: Difference) -> bool:
    return difference.higher_is_better is not None and not np.ndim(difference.delta)
