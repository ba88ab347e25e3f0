"""A report as one page, with no script and nothing to fetch."""

import html
import math
from collections.abc import Iterable, Mapping
from importlib import resources

import numpy as np

from metrix._scoring import tables
from metrix._scoring.layers import InputHistogram, LayerProbe
from metrix._scoring.verdict import Difference, Verdict
from metrix._util.text import printable


class _Markup(str):
    """HTML that is known to be safe. `_tag` escapes every other string."""


def page(
    verdict: Verdict | None,
    num_examples: int,
    metrics: Mapping[str, Difference],
    facts: Iterable[tables.Fact],
    notes: Iterable[str],
    layers: LayerProbe | None,
) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    title = f"Candidate against baseline, on {num_examples:,} examples"
    parts = [_tag("h1", title), _verdict(verdict), *(_tag("p", note) for note in notes)]
    if metrics:
        parts += [_tag("h2", "Differences"), _differences(metrics, verdict)]
    parts.append(_tag("dl", *map(_fact, facts)))
    if layers is not None and layers.names:
        parts += [*_errors(layers), *_histograms(layers)]
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>metrix: {verdict or 'comparison'}</title>\n<style>\n{style}</style>\n</head>\n"
        "<body>\n" + "\n".join(parts) + "\n</body>\n</html>\n"
    )


def _verdict(verdict: Verdict | None) -> _Markup:
    word, reason = "no verdict", "It takes labels, and a metric with a better direction."
    if verdict is not None:
        word, reason = str(verdict), verdict.reason
    return _tag("p", _tag("strong", word), " ", reason, kind=f"verdict {verdict or ''}")


def _differences(metrics: Mapping[str, Difference], verdict: Verdict | None) -> _Markup:
    rows = [_tag("tr", *(_tag("th", heading) for heading in (*tables.HEADINGS, "")))]
    for cells, difference in tables.rows(metrics):
        max_drop = verdict.max_drop if verdict and verdict.metric == cells[0] else None
        chart = _interval_chart(difference, max_drop) if difference else ""
        rows.append(_tag("tr", *(_tag("td", cell) for cell in (*cells, _Markup(chart)))))
    key = "Paired 95% intervals, each on its own scale round zero."
    key += " A drop in the red is more than is allowed." if verdict else ""
    return _tag("div", _tag("table", *rows), _tag("p", key, kind="key"), kind="wide")


def _fact(fact: tables.Fact) -> _Markup:
    value = _tag("strong", fact.value, kind="slower" if fact.value.endswith("slower") else "")
    return _tag("div", _tag("dt", fact.name), _tag("dd", value, " ", fact.detail))


def _errors(probe: LayerProbe) -> list[_Markup]:
    errors = {name: 10 ** (-snr / 20) for name, snr in probe.snr_db.items()}
    worst = max(filter(math.isfinite, errors.values()), default=0) or 1
    rows = [_tag("tr", *(_tag("th", each) for each in ("layer", "runs in", "error", "SNR", "")))]
    for name, error in errors.items():
        precision = "float32" if name in probe.in_float else "int8"
        share = error / worst if math.isfinite(error) else 1
        bar = _Markup(f'<div class="bar {precision}" style="width:{share:.1%}"></div>')
        cells = name, precision, f"{error:.2%}", f"{probe.snr_db[name]:.1f} dB", bar
        rows.append(_tag("tr", *(_tag("td", cell) for cell in cells)))
    key = (
        "The outputs' relative error with that layer alone in int8, "
        f"on {probe.sample.num_examples:,} examples."
    )
    table = _tag("div", _tag("table", *rows, kind="layers"), kind="wide")
    return [_tag("h2", "Error by layer"), table, _tag("p", key, kind="key")]


def _histograms(probe: LayerProbe) -> list[_Markup]:
    figures = [_histogram(name, inputs) for name, inputs in probe.inputs.items()]
    key = (
        "Each layer's inputs on those examples: counts on a logarithmic scale, exact zeros apart. "
        "The band is the chosen range."
    )
    grid = _tag("div", *figures, kind="grid")
    return [_tag("h2", "Activations and their ranges"), grid, _tag("p", key, kind="key")]


def _histogram(name: str, inputs: InputHistogram) -> _Markup:
    details = ["a range for each row"]
    if inputs.range is not None:
        details = ["{:.3g} to {:.3g}".format(*inputs.range), f"{inputs.clipped:.2%} clipped"]
    details += [f"{inputs.zeros:.0%} zeros"] if inputs.zeros >= 0.005 else []
    details += [f"{inputs.non_finite:,} not finite"] if inputs.non_finite else []
    caption = _tag("figcaption", _tag("strong", name), " ", ", ".join(details))
    return _tag("figure", caption, _Markup(_histogram_chart(inputs)))


# The charts are inline SVG. They hold only numbers, so nothing in them needs escaping.
def _interval_chart(difference: Difference, max_drop: float | None) -> str:
    """The difference and its interval against zero, with the drops that are not allowed shaded."""
    low, high = difference.interval
    if not math.isfinite(high - low):
        return ""
    reach = 1.2 * max(abs(low), abs(high), max_drop or 0) or 1

    def x(value: float) -> float:
        return 110 + 110 * value / reach

    shade = ""
    if max_drop is not None:
        left = 0 if difference.higher_is_better else x(max_drop)
        shade = f'<rect class="over" x="{left:.1f}" width="{x(-max_drop):.1f}" height="24"/>'
    return _svg(
        220,
        24,
        "The difference and its 95% interval, against zero",
        f'{shade}<path class="axis" d="M110 0V24"/>'
        f'<path class="span" d="M{x(low):.1f} 7v10m0 -5H{x(high):.1f}m0 -5v10"/>'
        f'<circle class="ink" cx="{x(difference.delta):.1f}" cy="12" r="4"/>',
    )


def _histogram_chart(inputs: InputHistogram) -> str:
    """Counts on a logarithmic scale, over a band that marks the chosen range."""
    low, high = inputs.edges[[0, -1]]
    heights = np.log1p(inputs.counts)
    heights *= 64 / (heights.max() or 1)
    width = 280 / len(heights)

    def x(value: float) -> float:
        return float(280 * (value - low) / (high - low))

    bars = "".join(f"V{70 - height:.0f}h{width:.2f}" for height in heights)
    shapes = f'<path class="ink" d="M0 70{bars}V70z"/>'
    if inputs.range is not None:
        left, right = map(x, inputs.range)
        shapes = (
            f'<rect class="band" x="{left:.1f}" width="{right - left:.1f}" height="70"/>{shapes}'
            f'<path class="edge" d="M{left:.1f} 0V70M{right:.1f} 0V70"/>'
        )
    ends = f'<text y="84">{low:.3g}</text><text x="280" y="84" text-anchor="end">{high:.3g}</text>'
    return _svg(280, 88, "Histogram of the layer's inputs", shapes + ends)


def _svg(width: int, height: int, label: str, shapes: str) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    return f'<svg {size} role="img" aria-label="{label}">{shapes}</svg>'


def _tag(name: str, *children: str, kind: str = "") -> _Markup:
    inside = "".join(
        child if isinstance(child, _Markup) else html.escape(printable(child)) for child in children
    )
    attribute = f' class="{kind.strip()}"' if kind else ""
    return _Markup(f"<{name}{attribute}>{inside}</{name}>")
