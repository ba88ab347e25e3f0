"""Draws a metric with matplotlib."""

from typing import TYPE_CHECKING

import numpy as np

from metrix._core.base import EvalMetric
from metrix._metrics.classification.confidence import CalibrationError
from metrix._metrics.classification.confusion import ConfusionMatrix
from metrix._metrics.classification.ranking import AUROC, Ranking
from metrix._util.extras import require
from metrix._util.typing import Floats, HostArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = tuple[Floats, Floats, Floats]

_MAX_LABELLED = 12


def plot(metric: EvalMetric, ax: "Axes | None" = None, *, local: bool = False) -> "Axes":
    """Draw a confusion matrix, a ROC curve, a precision-recall curve or a reliability diagram.

    Args:
        metric: a `ConfusionMatrix`, an `AUROC`, an `AveragePrecision` or a `CalibrationError`.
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
    if not isinstance(metric, ConfusionMatrix | Ranking | CalibrationError):
        raise TypeError(
            "plot draws a ConfusionMatrix, an AUROC, an AveragePrecision or a CalibrationError; "
            f"got {metric!r}. From a composite, take one with get_metric(index)"
        )
    name, value = metric.get() if local else metric.get_global()
    if ax is None:
        _, ax = require("matplotlib.pyplot", extra="plot").subplots(layout="constrained")
    if isinstance(metric, ConfusionMatrix):
        _draw_matrix(ax, value)
    else:
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
        if isinstance(metric, Ranking):
            _draw_ranking(ax, metric.curve(local=local), is_roc=isinstance(metric, AUROC))
        else:
            _draw_reliability(ax, *metric.curve(local=local))
    ax.set_title(name if np.ndim(value) else f"{name} = {value:.4f}", parse_math=False)
    return ax


def _draw_matrix(ax: "Axes", matrix: HostArray) -> None:
    ticker = require("matplotlib.ticker", extra="plot")
    is_multilabel = matrix.ndim == 3
    table = matrix.reshape(len(matrix), -1)
    ax.figure.colorbar(ax.imshow(table, cmap="Blues", vmin=0, aspect="auto"), ax=ax)
    for axis, size in ((ax.yaxis, table.shape[0]), (ax.xaxis, table.shape[1])):
        axis.set_major_locator(ticker.MaxNLocator(min(size + 1, _MAX_LABELLED), integer=True))
    if is_multilabel:
        ax.set(xticks=range(4), xticklabels=["TN", "FP", "FN", "TP"], ylabel="Label")
    else:
        ax.set(xlabel="Predicted class", ylabel="True class", aspect="equal")
    if len(table) <= _MAX_LABELLED:
        for (row, column), cell in np.ndenumerate(table):
            text = f"{cell:,}" if table.dtype.kind == "i" else f"{cell:.2f}"
            colour = "white" if cell > table.max() / 2 else "black"
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")


def _draw_ranking(ax: "Axes", curves: Curve | list[Curve], *, is_roc: bool) -> None:
    curves = curves if isinstance(curves, list) else [curves]
    for number, (x, y, _) in enumerate(curves):
        ax.plot(x, y, drawstyle="default" if is_roc else "steps-pre", label=f"class {number}")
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
