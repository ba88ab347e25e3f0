"""A report as one page, with no script and nothing to fetch."""

import html
import math
from importlib import resources
from typing import TYPE_CHECKING

from metrix._scoring import _charts, _text
from metrix._scoring._layers import Inputs, LayerProbe
from metrix._scoring._verdict import Verdict
from metrix._util.text import printable

if TYPE_CHECKING:
    from metrix._scoring._report import Report


class _Markup(str):
    """HTML that we made. `_tag` escapes every other string."""


def page(report: "Report", verdict: Verdict | None) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    title = f"Candidate against baseline, on {report.num_examples:,} examples"
    parts = [_tag("h1", title), _verdict(verdict), *(_tag("p", note) for note in report.notes)]
    if report.metrics:
        parts += [_tag("h2", "Differences"), _differences(report, verdict)]
    parts.append(_tag("dl", *map(_fact, _text.facts(report))))
    if report._layers is not None and report._layers.names:
        parts += [*_errors(report._layers), *_histograms(report._layers)]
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


def _differences(report: "Report", verdict: Verdict | None) -> _Markup:
    rows = [_tag("tr", *(_tag("th", heading) for heading in (*_text.HEADINGS, "")))]
    for cells, difference in _text.rows(report.metrics):
        max_drop = verdict.max_drop if verdict and verdict.metric == cells[0] else None
        chart = _charts.interval(difference, max_drop) if difference else ""
        rows.append(_tag("tr", *(_tag("td", cell) for cell in (*cells, _Markup(chart)))))
    key = "Paired 95% intervals, each on its own scale round zero."
    key += " A drop in the red is more than is allowed." if verdict else ""
    return _tag("div", _tag("table", *rows), _tag("p", key, kind="key"), kind="wide")


def _fact(fact: _text.Fact) -> _Markup:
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


def _histogram(name: str, inputs: Inputs) -> _Markup:
    details = ["a range for each row"]
    if inputs.range is not None:
        details = ["{:.3g} to {:.3g}".format(*inputs.range), f"{inputs.clipped:.2%} clipped"]
    details += [f"{inputs.zeros:.0%} zeros"] if inputs.zeros >= 0.005 else []
    details += [f"{inputs.non_finite:,} not finite"] if inputs.non_finite else []
    caption = _tag("figcaption", _tag("strong", name), " ", ", ".join(details))
    return _tag("figure", caption, _Markup(_charts.histogram(inputs)))


def _tag(name: str, *children: str, kind: str = "") -> _Markup:
    inside = "".join(
        child if isinstance(child, _Markup) else html.escape(printable(child)) for child in children
    )
    attribute = f' class="{kind.strip()}"' if kind else ""
    return _Markup(f"<{name}{attribute}>{inside}</{name}>")
