"""Fills in the templates of the page, for one candidate or several."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from metrix._scoring.layers import InputHistogram, LayerErrors
from metrix._scoring.report.cells import HEADINGS
from metrix._scoring.report.charts import Axis
from metrix._util.text import printable


def page(probe: LayerErrors | None = None, **sections: object) -> str:
    """The page with these sections, which are named as in `templates/page.html`."""
    if probe is not None and probe.snr_db:
        sampled = f"{probe.num_examples:,}"
        sections |= {"layers": list(_layers(probe)), "inputs": probe.inputs, "sampled": sampled}
    return str(_template().render({"verdict": None} | sections))


@functools.cache
def _template() -> Any:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("metrix._scoring.report"),
        autoescape=True,
        finalize=_spelled,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(Axis=Axis, HEADINGS=HEADINGS)
    templates.filters.update(log1p=math.log1p, caption=_caption)
    templates.tests.update(finite=math.isfinite)
    return templates.get_template("page.html")


def _spelled(value: object) -> object:
    """What `{{ value }}` shows, before it is escaped. A macro's HTML stays as it is."""
    if isinstance(value, float):
        return f"{value:.1f}"
    return value if hasattr(value, "__html__") else printable(value)


def _layers(probe: LayerErrors) -> Iterator[dict[str, object]]:
    errors = {name: 10 ** (-snr / 20) for name, snr in probe.snr_db.items()}
    precisions = probe.precisions
    worst = max(filter(math.isfinite, errors.values()), default=0) or 1
    for name, error in errors.items():
        yield {
            "name": name,
            "precision": precisions[name],
            "error": f"{error:.2%}",
            "snr_db": probe.snr_db[name],
            "percent_of_worst": 100 * error / worst if math.isfinite(error) else 100,
        }


def _caption(inputs: InputHistogram) -> str:
    details = ["no fixed range"]
    if inputs.range is not None:
        details = ["{:.3g} to {:.3g}".format(*inputs.range), f"{inputs.clipped:.2%} clipped"]
    details += [f"{inputs.zeros:.0%} zeros"] if inputs.zeros >= 0.005 else []
    details += [f"{inputs.non_finite:,} not finite"] if inputs.non_finite else []
    return ", ".join(details)
