"""Several candidates as one page: a table, and charts of quality against size and speed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metrix._scoring.markup import Markup, document, svg, tag
from metrix._scoring.ranking import Ranking
from metrix._scoring.tables import size
from metrix._scoring.verdict import candidate_interval
from metrix._util.text import rate

_WIDTH, _HEIGHT = 445, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 410, 8, 238  # The edges of the area in which points lie.


class _Point(NamedTuple):
    """A model's quality with its interval. `label` and `kind` are never a user's text."""

    label: str
    kind: str
    value: float
    low: float
    high: float


def ranking_page(ranking: Ranking) -> str:
    parts = [tag("h1", f"Candidates against the baseline, on {ranking.first._extent}")]
    if ranking.verdicts:
        headline, *details = ranking.conclusions()
        outcome = next(
            x for x in ("pass", "inconclusive", "fail") if x in ranking.verdicts.values()
        )
        lines = tag("p", tag("b", headline)), *(tag("p", line) for line in details)
        parts.append(tag("div", *lines, kind=f"verdict {outcome}"))
    parts += [*(tag("p", note) for note in ranking.notes), _table(ranking)]
    if ranking.quality is not None:
        parts += _charts(ranking, ranking.quality)
    return document("comparison", parts)


def _table(ranking: Ranking) -> Markup:
    # A wide table scrolls, and the verdicts should stay in view.
    columns = sorted(ranking.columns(), key=lambda column: column.heading != "verdict")
    rows = [
        tag("tr", tag("th", "model"), *(tag("th", each.heading) for each in columns)),
        tag("tr", tag("td", "baseline"), *(tag("td", each.baseline) for each in columns)),
    ]
    for index, name in enumerate(ranking.reports):
        cells = (_cell(each.cells[index]) for each in columns)
        rows.append(tag("tr", tag("td", f"{index + 1}. ", tag("strong", name)), *cells))
    return tag("div", tag("table", *rows, kind="ranking"), kind="wide")


def _cell(text: str) -> Markup:
    kind = text.rpartition(" ")[2]
    is_marked = kind in ("pass", "fail", "inconclusive", "slower")
    return tag("td", tag("b", text, kind=kind) if is_marked else text)


def _charts(ranking: Ranking, quality: str) -> list[Markup]:
    first, reports = ranking.first, ranking.reports.values()
    reference = first._differences[quality]
    points = [_Point("baseline", "baseline", *[reference.baseline] * 3)]
    for rank, (name, report) in enumerate(ranking.reports.items(), 1):
        found, kind = report._differences[quality], str(ranking.verdicts.get(name, ""))
        points.append(_Point(str(rank), kind, found.candidate, *candidate_interval(found)))
    limit, sign = None, 1 if reference.higher_is_better else -1
    if ranking.verdicts:
        limit = reference.baseline - sign * next(iter(ranking.verdicts.values())).max_drop
    sizes = [first.weight_bytes.baseline, *(each.weight_bytes.candidate for each in reports)]
    speeds = [first.examples_per_second.baseline, *(it.examples_per_second[1] for it in reports)]
    charts = {
        "size of the weights": _scatter(points, sizes, lambda x: size(round(x)), limit, sign),
        "examples per second": _scatter(points, speeds, rate, limit, sign),
    }
    figures = [
        tag("figure", tag("figcaption", tag("strong", f"{ranking.title(quality)} against {x}")), it)
        for x, it in charts.items()
        if it
    ]
    key = (
        "Higher on a chart is better. The numbers are the table's, and the bars are 95% intervals."
    )
    key += " A drop into the red is more than is allowed." if ranking.verdicts else ""
    heading = tag("h2", "Quality against size and speed")
    return [heading, tag("div", *figures, kind="charts"), tag("p", key, kind="key")]


def _scatter(
    points: Sequence[_Point],
    costs: Sequence[float | None],
    show: Callable[[float], str],
    limit: float | None,
    sign: int,
) -> Markup | None:
    """Plot each point that has a value and a cost. `sign` says which way is up."""
    pairs = zip(points, costs, strict=True)
    placed = [(it, cost) for it, cost in pairs if cost and math.isfinite(cost + it.value)]
    if not placed:
        return None
    values = [end for it, _ in placed for end in (it.value, it.low, it.high)]
    values = [each for each in (*values, limit) if each is not None and math.isfinite(each)]
    margin = 0.08 * (max(values) - min(values)) or 0.01 * abs(values[0]) or 0.01
    low, high = min(values) - margin, max(values) + margin
    widest = 1.08 * max(cost for _, cost in placed)

    def x(cost: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * cost / widest

    def y(value: float) -> float:
        share = (high - value if sign > 0 else value - low) / (high - low)
        return _TOP + (_BOTTOM - _TOP) * share

    shapes = []
    if limit is not None and math.isfinite(limit):
        area = f'y="{y(limit):.1f}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - y(limit):.1f}"'
        shapes.append(f'<rect class="over" x="{_LEFT}" {area}/>')
    for tick in _ticks(low, high):
        shapes.append(f'<path class="rule" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, y(tick) + 3, "end", f"{tick:.8g}"))
    shapes += [_text(x(tick), _BOTTOM + 15, "middle", show(tick)) for tick in _ticks(0, widest)]
    shapes.append(f'<path class="axis" d="M{_LEFT} {_BOTTOM}H{_RIGHT}"/>')
    spots = [(x(cost), y(point.value)) for point, cost in placed]
    for (point, _), (left, top) in zip(placed, spots, strict=True):
        marks = f'<circle cx="{left:.1f}" cy="{top:.1f}" r="3.5"/>'
        if math.isfinite(point.high - point.low):
            marks += f'<path d="M{left:.1f} {y(point.low):.1f}V{y(point.high):.1f}"/>'
        # A label goes on the right, unless it would cover another point there.
        covers = any((a, b) > (left, top) and a - left < 18 and abs(b - top) < 10 for a, b in spots)
        offset, anchor = (-7, "end") if covers else (7, "start")
        label = _text(left + offset, top + 3, anchor, point.label)
        shapes.append(f'<g class="point {point.kind}">{marks}{label}</g>')
    return svg(_WIDTH, _HEIGHT, "The quality of each model against its cost", "".join(shapes))


def _ticks(low: float, high: float) -> list[float]:
    """Up to six round numbers from `low` to `high`."""
    least = (high - low) / 6
    step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(least))) >= least)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
