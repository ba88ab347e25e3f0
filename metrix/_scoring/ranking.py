"""Several candidates in order of quality, as the cells that the terminal and the page both show."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from metrix._scoring.report import Report
from metrix._scoring.tables import FIGURE_TITLES, figure, size
from metrix._scoring.verdict import Difference, Verdict, candidate_interval
from metrix._util.text import number, printable, rate, table


class Column(NamedTuple):
    """A heading, the baseline's cell, and each candidate's cell in order of rank."""

    heading: str
    baseline: str
    cells: list[str]


class Ranking:
    """Orders `reports` by the metric of their `verdicts`, or without any, by the first there is.

    Attributes:
        quality: the name of that metric, or None if only the noise in the outputs was measured.
        reports: the reports by name, with the best quality first.
    """

    def __init__(self, reports: Mapping[str, Report], verdicts: Mapping[str, Verdict]) -> None:
        self.verdicts, self.first = verdicts, next(iter(reports.values()))
        judged = [verdict.metric for verdict in verdicts.values()] or [
            name
            for name in self.first._differences
            if all(_can_rank(report._differences[name]) for report in reports.values())
        ]
        self.quality = next(iter(judged), None)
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

    def title(self, name: str) -> str:
        return name if name in self.first.metrics else FIGURE_TITLES[name][0]

    def columns(self) -> list[Column]:
        return [column for column in self._columns() if any(column.cells)]

    def conclusions(self) -> list[str]:
        """Sentences on which candidates to choose; none without verdicts."""
        if not self.verdicts:
            return []
        verdict = next(iter(self.verdicts.values()))
        budget = f"{verdict.metric} at most {verdict.max_drop:.4g} worse"
        found = [f"{len(self.passing)} of {len(self.reports)} pass, with {budget}."]
        if (name := self.best("size")) is not None and (change := self.reports[name]._size_change):
            found.append(f"Smallest that passes: {name} (against the baseline: {change}).")
        if (name := self.best("speed")) is not None and (
            change := self.reports[name]._speed_change
        ):
            found.append(f"Fastest that passes: {name} (against the baseline: {change}).")
        unsettled = [name for name in self.reports if self.verdicts[name] == "inconclusive"]
        return found + [f"{name}: {self.verdicts[name].reason}" for name in unsettled]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self.reports.values() for note in each.notes))

    def __str__(self) -> str:
        columns = [Column("", "baseline", list(self.reports)), *self.columns()]
        rows = zip(*([it.heading, it.baseline, *it.cells] for it in columns), strict=True)
        sentences = ("\n".join(map(printable, each)) for each in (self.notes, self.conclusions()))
        parts = self.first._extent, table(list(rows), of_numbers=True), *sentences
        return "\n\n".join(filter(None, parts))

    def _columns(self) -> Iterator[Column]:
        first, reports = self.first, self.reports.values()
        for name, difference in first._differences.items():
            if np.ndim(difference.delta):  # Each candidate's own report shows these.
                continue
            found = [report._differences[name] for report in reports]
            if name in first.metrics:
                yield Column(
                    name, number(difference.baseline), [number(x.candidate) for x in found]
                )
                intervals = [[number(end, "+") for end in x.interval] for x in found]
                heading = "95% interval of change"
            else:
                yield Column(self.title(name), "", [figure(name, x.candidate) for x in found])
                intervals = [[figure(name, end) for end in candidate_interval(x)] for x in found]
                heading = "95% interval"
            if name == self.quality:
                yield Column(heading, "", [f"[{low}, {high}]" for low, high in intervals])
            if name == "kl_divergence" and first.num_tokens is not None:
                yield Column("median KL", "", [f"{each.kl_median:.3g}" for each in reports])
                yield Column("99% KL", "", [f"{each.kl_p99:.3g}" for each in reports])
        if self.quality is None and first.snr_db is not None:
            yield Column("signal to noise", "", [f"{each.snr_db:.1f} dB" for each in reports])
        if any(each.weight_bytes.candidate for each in reports):
            sizes = [size(each.weight_bytes.candidate) for each in reports]
            yield Column("weights", size(first.weight_bytes.baseline), sizes)
        rates = [rate(each.examples_per_second.candidate) for each in reports]
        yield Column("examples/s", rate(first.examples_per_second.baseline), rates)
        yield Column("speed", "", [each._speed_change for each in reports])
        yield Column("verdict", "", [str(self.verdicts.get(name, "")) for name in self.reports])

    def _drop(self, report: Report) -> float:
        if self.quality is None:
            drop = -(report.snr_db or 0)
        else:
            difference = report._differences[self.quality]
            drop = -difference.delta if difference.higher_is_better else difference.delta
        return math.inf if math.isnan(drop) else drop

    def _cost(self, name: str, by: str) -> float:
        report = self.reports[name]
        if by == "speed":
            return -report.examples_per_second.candidate
        return math.nan if report.weight_bytes.candidate is None else report.weight_bytes.candidate


def _can_rank(difference: Difference) -> bool:
    return difference.higher_is_better is not None and not np.ndim(difference.delta)
