import json
import math

import numpy as np
import pytest

import metrix
from metrix.callbacks import BestSoFar, EarlyStopping, fit

pytestmark = pytest.mark.usefixtures("quick_compiles")


def holding(value):
    metric = metrix.EvalMetric("score")
    metric.sum_metric, metric.num_inst, metric.higher_is_better = value, 1, True
    return metric


@pytest.mark.parametrize(
    ("options", "values", "bests"),
    [
        ({}, [1, 2, 2, 3, 1, 3], [0, 1, 3]),
        ({"higher_is_better": False}, [2, 3, 1, 1, 5], [0, 2]),
        ({"min_delta": 1}, [0, 1, 1.5, 2, 2.5], [0, 2]),
        ({}, [math.nan, 1, math.nan, math.nan], [1]),
        ({}, [math.nan, math.nan], []),
    ],
)
def test_it_stops_at_the_last_value_though_resumed_at_each(options, values, bests):
    found, stops, saved = [], [], EarlyStopping().state_dict()
    for value in values:
        stopping = EarlyStopping(patience=2, **options)
        stopping.load_state_dict(json.loads(json.dumps(saved)))
        found.append(stopping.update(holding(value)))
        stops.append(stopping.should_stop)
        saved = stopping.state_dict()
    assert np.flatnonzero(found).tolist() == bests
    assert stops == [False] * (len(values) - 1) + [True]
    assert stopping.epoch == (bests[-1] if bests else None)


def test_fit_follows_the_validation_of_a_collection(log):
    errors, saved = iter([3.0, 1.0, 2.0, 2.0, 0.0]), []
    stopping = EarlyStopping("error", patience=2, on_best=lambda: saved.append(stopping.value))
    history = fit(
        lambda _: {"labels": [0.0], "preds": [9.0], "loss": 0.5},
        [None],
        metrix.Collection(error=metrix.MAE(), loss=metrix.Mean()),
        epochs=9,
        callbacks=[stopping, seen := BestSoFar("loss", higher_is_better=False, split="train")],
        eval_step=lambda _: {"labels": [0.0], "preds": [next(errors)], "loss": 0.0},
        eval_batches=[None],
    )
    assert [epoch["validation"]["error"] for epoch in history] == [3, 1, 2, 2]
    assert (saved, stopping.epoch, seen.value) == ([3, 1], 1, 0.5)
    assert log.messages[-1] == "Epoch[3] Stopping early"


def test_one_class_has_its_metrics_direction():
    best, metric = BestSoFar("recall_per_class/1"), metrix.Recall(num_classes=2, average=None)
    for preds in ([1, 0], [1, 1]):
        metric.update([1, 1], preds)
        assert best.update(metric)
    assert best.value == 0.75


class ErrorRate(metrix.Accuracy):
    def get(self):
        return "error", 1 - super().get()[1]


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("accuracy", {"monitor": "acc"}, r"\['accuracy'\]; got 'acc'"),
        (["mae", "mse"], {}, "monitor must name one"),
        ("mean", {}, "higher_is_better=True or False"),
        (ErrorRate(), {}, "whether a higher error is better"),
        ("accuracy", {"split": "validation"}, 'split="train"'),
    ],
)
def test_a_mistake_stops_fit_by_the_first_batch(metric, options, message):
    batches = iter([([0, 1, 1], [0, 1, 0]), "unread"])
    with pytest.raises(ValueError, match=message):
        fit(tuple, batches, metric, callbacks=BestSoFar(**{"split": "train"} | options))
    assert list(batches)[-1] == "unread"
