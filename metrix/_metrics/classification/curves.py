"""The curves of a ranking, and the points on them at which a classifier may operate."""

from typing import NamedTuple

import numpy as np

from metrix._util import checks
from metrix._util.typing import Floats, HostArray


class RocPoint(NamedTuple):
    false_positive_rate: float
    true_positive_rate: float
    threshold: float


class PrecisionRecallPoint(NamedTuple):
    recall: float
    precision: float
    threshold: float


class RocCurve(NamedTuple):
    false_positive_rate: Floats
    true_positive_rate: Floats
    thresholds: Floats


class PrecisionRecallCurve(NamedTuple):
    recall: Floats
    precision: Floats
    thresholds: Floats


def one_bound(**bounds: float | None) -> float:
    """The one of two bounds that was given."""
    given = {name: bound for name, bound in bounds.items() if bound is not None}
    if len(given) != 1:
        raise TypeError(f"at() takes exactly one of {'= and '.join(bounds)}=")
    return checks.number(*given.popitem(), least=0, most=1)


def roc_point(curve: RocCurve, bound: float, *, is_on_fpr: bool) -> RocPoint:
    fpr, tpr, _ = curve
    if np.isnan(fpr + tpr).any():
        return RocPoint(np.nan, np.nan, np.nan)
    at = _best(fpr <= bound, tpr, -fpr) if is_on_fpr else _best(tpr >= bound, -fpr, tpr)
    return RocPoint(*(float(x[at]) for x in curve))


def precision_recall_point(
    curve: PrecisionRecallCurve, bound: float, *, is_on_recall: bool
) -> PrecisionRecallPoint:
    if np.isnan(curve.recall).any():
        return PrecisionRecallPoint(np.nan, np.nan, np.nan)
    # The first point predicts nothing, so its precision of 1 is only a convention.
    recall, precision, thresholds = (x[1:] for x in curve)
    bounded, free = (recall, precision) if is_on_recall else (precision, recall)
    if not (bounded >= bound).any():
        return PrecisionRecallPoint(0.0, np.nan, np.inf)
    at = _best(bounded >= bound, free, bounded)
    return PrecisionRecallPoint(*(float(x[at]) for x in (recall, precision, thresholds)))


def _best(is_allowed: HostArray, aim: Floats, tie_breaker: Floats) -> int:
    is_best = is_allowed & (aim == aim[is_allowed].max())
    return int(np.where(is_best, tie_breaker, -np.inf).argmax())
