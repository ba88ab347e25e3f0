"""Draws a metric with matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np

from metrix._core.base import EvalMetric
from metrix._metrics.classification.confidence import CalibrationError
from metrix._metrics.classification.confusion import ConfusionMatrix
from metrix._metrics.classification.ranking import AUROC, Ranking
from metrix._metrics.wrappers.bootstrap import Bootstrap
from metrix._metrics.wrappers.groups import PerGroup
from metrix._util.extras import require
from metrix._util.typing import Floats, HostArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = tuple[Floats, Floats, Floats]

_MAX_LABELLED, _MAX_NAMED = 12, 30


def plot(metric: EvalMetric, ax: "Axes | None" = None, *, local: bool = False) -> "Axes":
    """Draw a confusion matrix, a curve, a reliability diagram, or a value for each group.

    Args:
        metric: a `ConfusionMatrix`, an `AUROC`, an `AveragePrecision`, a `CalibrationError`, or a
            `PerGroup` of one value. Inside a `Bootstrap`, the groups get their 95% intervals.
        ax: the matplotlib axes to draw on. By default a new figure is made.
        local: whether to draw only the window, and not everything since `reset()`.

    Returns:
        The axes.

    Raises:
        ImportError: if matplotlib, which the `plot` extra brings, is not installed.
        TypeError: for any other metric.

    >>> from matplotlib.figure import Figure
    >>> metric = ConfusionMatrix(num_classes=2)
    >>> metric.update([0, 1, 1], [0, 1, 0])
    >>> plot(metric, Figure().subplots()).get_xlabel()
    'Predicted class'
    """
    inner = metric._inner if isinstance(metric, Bootstrap) else metric
    has_groups = isinstance(inner, PerGroup) and np.ndim(inner.get()[1][0]) == 1
    if not (has_groups or isinstance(metric, ConfusionMatrix | Ranking | CalibrationError)):
        raise TypeError(
            "plot draws a ConfusionMatrix, an AUROC, an AveragePrecision, a CalibrationError or a "
            f"PerGroup of one value; got {metric!r}. From a composite, take one with "
            "get_metric(index)"
        )
    (name, value), *_ = metric.get_name_value() if local else metric.get_global_name_value()
    if ax is None:
        _, ax = require("matplotlib.pyplot", extra="plot").subplots(layout="constrained")
    # Between dollar signs, matplotlib would read a name as a formula.
    names = [each.replace("$", r"\$") for each in metric._entry_names(name) or ()]
    if has_groups:
        _draw_groups(
            ax,
            value,
            names,
            metric.interval(local=local) if isinstance(metric, Bootstrap) else None,
        )
    elif isinstance(metric, ConfusionMatrix):
        _draw_matrix(ax, value, names)
    else:
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
        if isinstance(metric, Ranking):
            _draw_ranking(ax, metric.curve(local=local), names, is_roc=isinstance(metric, AUROC))
        elif isinstance(metric, CalibrationError):
            _draw_reliability(ax, *metric.curve(local=local))
    ax.set_title(name if np.ndim(value) else f"{name} = {value:.4f}", parse_math=False)
    return ax


def _draw_groups(
    ax: "Axes", values: Floats, names: list[str], ends: tuple[Any, Any] | None
) -> None:
    places = np.arange(len(values))
    if ends:
        ax.hlines(places, ends[0][0], ends[1][0])
    ax.plot(values, places, "o")
    ax.set_yticks(places, names or list(map(str, places)))
    ax.set(ylim=(len(values) - 0.5, -0.5), ylabel="Group")


def _draw_matrix(ax: "Axes", matrix: HostArray, names: list[str]) -> None:
    ticker = require("matplotlib.ticker", extra="plot")
    is_multilabel = matrix.ndim == 3
    table = matrix.reshape(len(matrix), -1)
    ax.figure.colorbar(ax.imshow(table, cmap="Blues", vmin=0, aspect="auto"), ax=ax)
    for axis, size in ((ax.yaxis, table.shape[0]), (ax.xaxis, table.shape[1])):
        axis.set_major_locator(ticker.MaxNLocator(min(size + 1, _MAX_LABELLED), integer=True))
    if 0 < len(names) <= _MAX_NAMED:
        ax.set_yticks(range(len(names)), names)
        if not is_multilabel:
            ax.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    if is_multilabel:
        ax.set(xticks=range(4), xticklabels=["TN", "FP", "FN", "TP"], ylabel="Label")
    else:
        ax.set(xlabel="Predicted class", ylabel="True class", aspect="equal")
    if len(table) <= _MAX_LABELLED:
        for (row, column), cell in np.ndenumerate(table):
            text = f"{cell:,}" if table.dtype.kind == "i" else f"{cell:.2f}"
            colour = "white" if cell > table.max() / 2 else "black"
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")


def _draw_ranking(
    ax: "Axes", curves: Curve | list[Curve], names: list[str], *, is_roc: bool
) -> None:
    curves = curves if isinstance(curves, list) else [curves]
    for number, (x, y, _) in enumerate(curves):
        label = names[number] if len(names) == len(curves) else f"class {number}"
        ax.plot(x, y, drawstyle="default" if is_roc else "steps-pre", label=label)
    if 1 < len(curves) <= _MAX_LABELLED:
        ax.legend(fontsize="small")
    if is_roc:
        _draw_diagonal(ax)
        ax.set(xlabel="False positive rate", ylabel="True positive rate")
    else:
        ax.set(xlabel="Recall", ylabel="Precision")


def _draw_reliability(ax: "Axes", claimed: Floats, true: Floats, weights: Floats) -> None:
    _draw_diagonal(ax)
    (line,) = ax.plot(claimed, true)
    areas = 10 + 200 * weights / max(weights.max(initial=0), 1e-300)
    ax.scatter(claimed, true, s=areas, color=line.get_color(), clip_on=False)
    ax.set(xlabel="Predicted probability", ylabel="Share that came true")


def _draw_diagonal(ax: "Axes") -> None:
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", zorder=0)
