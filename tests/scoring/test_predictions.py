import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_report_is_that_of_the_models(rng):
    labels, (a, b), cluster = (
        rng.integers(4, size=90),
        rng.normal(size=(2, 90, 4)),
        np.arange(90) // 3,
    )
    found = metrix.compare_predictions(labels, a, {"b": b}, ["acc", "f1"], cluster=cluster)
    batches = [metrix.Batch(np.arange(90), labels, cluster=cluster)]
    wanted = metrix.compare(
        a.__getitem__, b.__getitem__, batches, ["acc", metrix.F1(num_classes=4)]
    )
    assert (found["b"].metrics.keys(), found["b"].worst) == (wanted.metrics.keys(), wanted.worst)
    for name, difference in wanted.metrics.items():
        assert found["b"].metrics[name].interval == pytest.approx(difference.interval)
    for text in (str(found), str(found["b"]), found.to_html(), found["b"].to_markdown()):
        assert [word for word in ("nan", "examples/s", "warm-up") if f" {word}" in text] == []


@pytest.mark.parametrize("dtype", ["object", "string", "category"])
def test_a_frames_columns_of_names_by_group(rng, dtype):
    frame = pd.DataFrame({x: rng.choice(["no", "yes"], 60) for x in ("y", "a", "b", "g")}).astype(
        dtype
    )
    report = metrix.compare_predictions(frame.y, frame.a, frame.b, "f1", group=frame.g)
    wanted = [sk.f1_score(x.y == "yes", x.b == "yes") for _, x in frame.groupby("g", observed=True)]
    assert report.metrics["f1_by_group"].candidate == pytest.approx(wanted)
    with pytest.raises(ValueError, match="has another index"):
        metrix.compare_predictions(frame.y, frame.a, frame.b[::-1])


def test_classes_may_be_floats():
    labels, preds = [1.0, 2.0, 3.0, 3.0], [1.0, 2.0, 3.0, 5.0]
    found = metrix.compare_predictions(labels, labels, preds, "f1").metrics["f1_macro"]
    assert found.candidate == pytest.approx(sk.f1_score(labels, preds, average="macro"))


def test_a_few_equal_scores_are_no_evidence():
    right = [True] * 20
    assert metrix.compare_predictions(None, right, right).verdict(0.01) == "inconclusive"
    assert metrix.compare_predictions(None, right * 50, right * 50).verdict(0.01) == "pass"
    assert metrix.compare_predictions(None, right, [0, 1] * 10).verdict(0.01) == "fail"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (([1, 2], [1, 2], [1]), "their lengths are"),
        (([0.5, 1.5], [0.5, 1.5], [1.0, 2.0]), "pass metrics="),
        ((["ham", "spam"], [0.1, 0.9], [0.2, 0.8], "auroc"), "say which"),
        ((None, ["a"], ["b"]), "must be scores"),
        ((["a", "b"], ["a", "b"], ["a", None]), "candidate has missing values"),
        ((pd.Series([1, None], dtype="Int64"), [1, 2], [1, 2]), "labels has missing values"),
        (([1, 2], np.ma.array([1, 2], mask=[0, 1]), [1, 2]), "baseline has missing values"),
        ((["a", "b", "c"], [0, 1, 2], [0, 2, 1], "accuracy"), "both as names, or both as ids"),
    ],
)
def test_mistakes_are_named(columns, message):
    with pytest.raises(ValueError, match=message):
        metrix.compare_predictions(*columns)


def test_a_gain_is_called_one_and_what_is_unknown_is_no_number():
    report = metrix.compare_predictions(None, [0, 1] * 50, [1] * 100, group=[0] * 99 + [1])
    low, high = report.metrics["score"].interval
    assert f"better by 0.5 (95% interval {low:.3g} to {high:.3g})" in report.verdict(0.01).reason
    assert "nan" not in str(report)


def test_columns_that_share_no_class_are_refused():
    with pytest.raises(ValueError, match="no class in common"):
        metrix.compare_predictions([0, 1], ["no", "yes"], [0, 1])
    ones = np.ones(50, np.uint64)
    assert metrix.compare_predictions(ones, ones, ones * 2).verdict(0.1) == "fail"


def test_a_p_value_agrees_with_its_interval(rng):
    noise = rng.lognormal(size=24) - 1.6
    found = [
        metrix.compare_predictions(None, noise * 0 + 2, noise + 2 + gain).metrics["score"]
        for gain in np.linspace(-4, 4, 17)
    ]
    are_clear = [x.interval[0] * x.interval[1] > 0 for x in found]
    assert [x.p_value < 0.05 for x in found] == are_clear != [are_clear[0]] * 17


def test_the_worst_group_changes_no_more_than_some_group_does(rng):
    errors, group = rng.uniform(20, 80, 400), np.arange(400) % 2
    errors[group == 1] = errors[group == 0]  # So either may be the worst.
    found = metrix.compare_predictions(0 * errors, errors, errors + 1 + group, "mae", group=group)
    low, high = found.metrics["mae_worst_group"].interval
    assert 0.9 < low < 2 < high < 2.1
    assert found.metrics["mae_worst_group"].p_value < 0.05
