import jax.numpy as jnp
import numpy as np
import pytest

import metrix
from tests.metrics.feeding import assert_close, value

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_function_sees_the_callers_axes(rng, place):
    labels, scores = rng.integers(4, size=(6, 5)), rng.normal(size=(6, 4, 5)).astype("f4")
    hits, mask = scores.argmax(1) == labels, rng.random((6, 5)) < 0.7
    tokens = metrix.from_function(lambda y, p: p.argmax(1) == y, name="tokens", ignore_label=0)
    tokens.update(place(labels), place(scores), mask=place(mask))
    assert tokens.get() == ("tokens", hits[mask & (labels != 0)].mean())
    sequences = metrix.from_function(lambda y, p: (p.argmax(1) == y).any(1))
    sequences.update(place(labels), place(scores), weight=np.arange(6))
    assert_close(sequences.get()[1], np.average(hits.any(1), weights=np.arange(6)))


def test_a_function_never_broadcasts_and_needs_no_labels():
    assert value(metrix.from_function(lambda y, p: (y - p) ** 2), [[1], [4], [7]], [1, 4, 7]) == 0
    assert value(metrix.from_function(lambda _, p: p.sum(1)), None, [[1, 2], [3, 4]]) == 5


def test_a_function_cannot_hide_nan():
    metric = metrix.from_function(lambda y, p: p.argmax(1) == y)
    with pytest.warns(RuntimeWarning, match="1 row had a NaN"):
        assert np.isnan(value(metric, [0, 1], [[np.nan, 0], [0, 1]]))


def test_a_function_that_takes_the_mean_is_refused():
    with pytest.raises(ValueError, match="one value for each row"):
        metrix.from_function(lambda y, p: abs(y - p).mean()).update([1, 2], [1, 2])


def test_custom_metric_in_mxnets_forms():
    metric = metrix.create(lambda label, pred: np.abs(label - pred).mean())
    metric.update([np.zeros(3), np.zeros(1)], [jnp.ones(3), jnp.full(1, 3)])
    assert metric.get() == ("custom(<lambda>)", 2.0)
    extra = metrix.np(
        lambda label, pred: (pred.sum(), len(pred)), "total", allow_extra_outputs=True
    )
    extra.update([np.zeros(2)], [np.float32([1, 2]), np.ones(9)])
    assert extra.get_global() == ("total", 1.5)
    with pytest.raises(ValueError, match="paired by position"):
        metric.update([np.zeros(2)], [np.ones(2), np.ones(2)])


def test_check_label_shapes():
    a = np.zeros((2, 3))
    labels, preds = metrix.check_label_shapes(a, a[:, 0], wrap=True)
    assert (len(labels), labels[0] is a, preds[0].shape) == (1, True, (2,))
    with pytest.raises(ValueError, match=r"shape \(2, 3\) and predictions \(2,\)"):
        metrix.check_label_shapes(a, a[:, 0], shape=True)
    with pytest.raises(ValueError, match="length 1 and predictions 2"):
        metrix.check_label_shapes([a], [a, a])


def test_an_ignored_label_is_never_scored_within_a_row():
    labels, preds = [[1, 2], [3, -100], [-100, -100]], [[1, 3], [3, 3], [0, 0]]
    sequences = metrix.from_function(lambda y, p: abs(y - p).sum(1), ignore_label=-100)
    with pytest.raises(metrix.InvalidInputError, match="1 row had ignore_label among other"):
        value(sequences, labels, preds)
    sequences.on_invalid = "skip"
    assert sequences.get()[1] == 1
    with pytest.raises(metrix.InvalidInputError, match="1 row had ignore_label for only some"):
        value(metrix.R2(num_outputs=2, ignore_label=-100), labels, preds)
