"""Draws a metric with matplotlib."""

from typing import Any

import numpy as np

from metrix._core.base import EvalMetric
from metrix._metrics.classification.confidence import CalibrationError
from metrix._metrics.classification.confusion import ConfusionMatrix
from metrix._metrics.classification.ranking import AUROC, Ranking
from metrix._util.extras import require

_MAX_LABELLED = 12


def plot(metric: EvalMetric, ax: Any = None, *, local: bool = False) -> Any:
    """Draw a `ConfusionMatrix`, or the curve of an `AUROC`, an `AveragePrecision` or a
    `CalibrationError`, since `reset()` or over the window. Returns the matplotlib axes.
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


def _draw_matrix(ax: Any, matrix: Any) -> None:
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


def _draw_ranking(ax: Any, curves: Any, *, is_roc: bool) -> None:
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


def _draw_reliability(ax: Any, claimed: Any, true: Any, weights: Any) -> None:
    _draw_diagonal(ax)
    (line,) = ax.plot(claimed, true)
    areas = 10 + 200 * weights / max(weights.max(initial=0), 1e-300)
    ax.scatter(claimed, true, s=areas, color=line.get_color(), clip_on=False)
    ax.set(xlabel="Predicted probability", ylabel="Share that came true")


def _draw_diagonal(ax: Any) -> None:
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", zorder=0)
