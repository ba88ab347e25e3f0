"""Partial areas and operating points, against scikit-learn's curves."""

import numpy as np
import pytest
from scipy import optimize
from sklearn import metrics as sk

import metrix
from tests.metrics.feeding import assert_close, value

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def scored(rng):
    labels = rng.integers(2, size=300)
    return labels, (1 / (1 + np.exp(-labels - rng.normal(size=300)))).round(2)


@pytest.mark.parametrize("max_fpr", [0.001, 0.13, 1])
def test_partial_area(rng, scored, max_fpr):
    weight = rng.random(300)
    wanted = sk.roc_auc_score(*scored, max_fpr=max_fpr, sample_weight=weight)
    assert_close(value(metrix.AUROC(max_fpr=max_fpr), *scored, weight=weight, parts=2), wanted)


def test_the_error_bound_holds_for_a_partial_area(rng):
    labels = rng.integers(2, size=4000)
    scores, metric = labels + rng.normal(size=4000), metrix.AUROC(max_fpr=0.5, resolution=2)
    error = abs(value(metric, labels, scores) - sk.roc_auc_score(labels, scores, max_fpr=0.5))
    assert 0 < error <= metric.error_bound() < 0.05


def test_points_of_the_roc_curve(scored):
    metric, (fpr, tpr, _) = metrix.AUROC(), sk.roc_curve(*scored, drop_intermediate=False)
    metric.update(*scored)
    point = metric.at(fpr=0.1)
    assert_close(point.true_positive_rate, tpr[fpr <= 0.1].max())
    assert_close(metrix.evaluate("recall", *scored, threshold=point.threshold), point[1])
    assert_close(metric.at(tpr=0.9).false_positive_rate, fpr[tpr >= 0.9].min())
    crossing = optimize.brentq(lambda x: 1 - x - np.interp(x, fpr, tpr), 0, 1)
    assert_close(metric.equal_error_rate(), crossing)
    with pytest.raises(TypeError, match="exactly one of fpr= and tpr="):
        metric.at(fpr=0.1, tpr=0.9)
    assert np.isnan([*metrix.AUROC().at(fpr=0.1), metrix.AUROC().equal_error_rate()]).all()


def test_points_of_precision_and_recall(scored):
    metric, (precision, recall, _) = metrix.AveragePrecision(), sk.precision_recall_curve(*scored)
    metric.update(*scored)
    assert_close(metric.at(precision=0.8).recall, recall[precision >= 0.8].max())
    assert_close(metric.at(recall=0.5).precision, precision[recall >= 0.5].max())
    metric.reset()
    metric.update([0, 1], [0.9, 0.1])
    np.testing.assert_equal(tuple(metric.at(precision=0.8)), (0, np.nan, np.inf))
