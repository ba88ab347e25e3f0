"""A report as one page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from metrix._scoring import tables
from metrix._scoring.layers import InputHistogram, LayerErrors
from metrix._scoring.markup import Markup, document, svg, tag
from metrix._scoring.verdict import Difference, Verdict


def page(
    verdict: Verdict | None,
    extent: str,
    metrics: Mapping[str, Difference],
    facts: Iterable[tables.Fact],
    notes: Iterable[str],
    layers: LayerErrors | None,
) -> str:
    title = f"Candidate against baseline, on {extent}"
    parts = [tag("h1", title), _verdict(verdict), *(tag("p", note) for note in notes)]
    if metrics:
        parts += [tag("h2", "Differences"), _differences(metrics, verdict)]
    parts.append(tag("dl", *map(_fact, facts)))
    if layers is not None and layers.snr_db:
        parts += [*_errors(layers), *_histograms(layers)]
    return document("comparison" if verdict is None else verdict, parts)


def _verdict(verdict: Verdict | None) -> Markup:
    if verdict is None:
        reason = "It takes a metric with a better direction, or a figure to judge by."
        return tag("p", tag("strong", "no verdict"), " ", reason, kind="verdict")
    return tag("p", tag("strong", str(verdict)), " ", verdict.reason, kind=f"verdict {verdict}")


def _differences(metrics: Mapping[str, Difference], verdict: Verdict | None) -> Markup:
    rows = [tag("tr", *(tag("th", heading) for heading in (*tables.HEADINGS, "")))]
    for cells, difference in tables.rows(metrics):
        max_drop = verdict.max_drop if verdict is not None and verdict.metric == cells[0] else None
        chart = _interval_chart(difference, max_drop) if difference else ""
        rows.append(tag("tr", *(tag("td", cell) for cell in (*cells, Markup(chart)))))
    key = "Paired 95% intervals, each on its own scale round zero."
    key += "" if verdict is None else " A drop in the red is more than is allowed."
    return tag("div", tag("table", *rows), tag("p", key, kind="key"), kind="wide")


def _fact(fact: tables.Fact) -> Markup:
    value = tag("strong", fact.value, kind="slower" if fact.value.endswith("slower") else "")
    return tag("div", tag("dt", fact.name), tag("dd", value, " ", fact.detail))


def _errors(probe: LayerErrors) -> list[Markup]:
    errors = {name: 10 ** (-snr / 20) for name, snr in probe.snr_db.items()}
    worst = max(filter(math.isfinite, errors.values()), default=0) or 1
    rows = [tag("tr", *(tag("th", each) for each in ("layer", "precision", "error", "SNR", "")))]
    for name, error in errors.items():
        precision = "float32" if name in probe.in_float else "quantized"
        share = error / worst if math.isfinite(error) else 1
        bar = Markup(f'<div class="bar {precision}" style="width:{share:.1%}"></div>')
        cells = name, precision, f"{error:.2%}", f"{probe.snr_db[name]:.1f} dB", bar
        rows.append(tag("tr", *(tag("td", cell) for cell in cells)))
    key = (
        "The outputs' relative error with only that layer quantized, "
        f"on {probe.num_examples:,} examples."
    )
    table = tag("div", tag("table", *rows, kind="layers"), kind="wide")
    return [tag("h2", "Error by layer"), table, tag("p", key, kind="key")]


def _histograms(probe: LayerErrors) -> list[Markup]:
    figures = [_histogram(name, inputs) for name, inputs in probe.inputs.items()]
    key = (
        "Each layer's inputs on those examples: counts on a logarithmic scale, exact zeros apart. "
        "The band is the chosen range."
    )
    grid = tag("div", *figures, kind="grid")
    return [tag("h2", "Activations and their ranges"), grid, tag("p", key, kind="key")]


def _histogram(name: str, inputs: InputHistogram) -> Markup:
    details = ["no fixed range"]
    if inputs.range is not None:
        details = ["{:.3g} to {:.3g}".format(*inputs.range), f"{inputs.clipped:.2%} clipped"]
    details += [f"{inputs.zeros:.0%} zeros"] if inputs.zeros >= 0.005 else []
    details += [f"{inputs.non_finite:,} not finite"] if inputs.non_finite else []
    caption = tag("figcaption", tag("strong", name), " ", ", ".join(details))
    return tag("figure", caption, Markup(_histogram_chart(inputs)))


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
    return svg(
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
    return svg(280, 88, "Histogram of the layer's inputs", shapes + ends)
