import json
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import metrix
from metrix import Batch, quant
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.ranges import METHODS, bins_to_keep

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 6)).astype(np.float32)
X = RNG.normal(size=(48, 4)).astype(np.float32)
Y = np.where(np.arange(48) % 4, (X @ W).argmax(1), 0)
MODEL = as_quantizable(lambda x: x @ W)  # One object, so that the tests share its compilations.
SIZE = 200_000


def of(*values):
    return quant.collect_statistics(MODEL, [np.float32(each).reshape(-1, 4) for each in values])


def contents(stats):
    parts = *stats.histogram("W"), *stats.channel_ranges("W"), stats.counts("W")
    return [np.asarray(part).tolist() for part in parts], stats.num_examples


def squared_error(x, low, high):
    step = (max(high, 0) - min(low, 0)) / 255
    return np.mean((np.rint(np.clip(x, low, high) / step) * step - x) ** 2)


def test_extremes_counts_and_the_histogram_match_numpy():
    x = np.where(X > -1, X, 0)
    stats = of(x[:16], x[16:32], x[32:])
    assert stats.range("W", "minmax") == (x.min(), x.max())
    assert_array_equal(stats.channel_ranges("W"), [x.min(0), x.max(0)])
    assert stats.counts("W") == (x.size, np.sum(x == 0), 0)
    counts, edges = stats.histogram("W")
    assert_array_equal(counts, np.histogram(x[x != 0], edges)[0])
    assert json.loads(stats.to_json(method="minmax"))["ranges"] == {"W": [x.min(), x.max()]}


def test_a_file_holds_the_sums_of_the_channels_and_of_their_products(tmp_path):
    of(X[:16]).merge(of(X[16:32], X[32:])).save(tmp_path / "file")
    sums = json.loads((tmp_path / "file").read_text())["tensors"]["W"]["sums"]
    x = np.float64(X)
    np.testing.assert_allclose(sums, [x.sum(axis=0), *x.T @ x], atol=1e-4)


def test_values_that_are_not_finite_are_counted_apart():
    with pytest.warns(RuntimeWarning, match="2 non-finite values reached 'W'"):
        stats = of([-2, np.nan, 6, np.inf])
    assert (stats.range("W", "minmax"), stats.counts("W").non_finite) == ((-2, 6), 2)


def test_an_all_zero_batch_may_come_first_or_last():
    zeros, values = [0, 0, 0, 0], [1, 3, 3.5, 0]
    assert contents(of(zeros, values)) == contents(of(values, zeros))
    assert of(zeros, values).range("W", "minmax") == (0, 3.5)


@given(st.permutations(range(48)), st.integers(1, 2))
def test_order_and_workers_do_not_matter(order, split):
    parts = X[order].reshape(3, 16, 4)
    theirs = pickle.loads(pickle.dumps(of(*parts[split:])))
    assert contents(of(*parts[:split]).merge(theirs)) == contents(of(X))


def test_masked_rows_and_positions_are_left_out():
    keep = np.arange(48) % 3 == 0
    spoiled = np.where(keep[:, None], X, np.nan)
    rows = quant.collect_statistics(MODEL, [Batch(spoiled, Y, mask=keep)])
    assert contents(rows) == contents(of(X[keep]))
    assert rows.metrics["accuracy"] == np.mean((X @ W).argmax(1)[keep] == Y[keep])
    tokens = Batch(spoiled.reshape(16, 3, 4), mask=keep.reshape(16, 3))
    assert contents(quant.collect_statistics(MODEL, [tokens])) == contents(rows)


def test_memory_does_not_grow_with_the_batches():
    held = []

    def batches():
        for index in range(100):
            if index in (10, 99):
                held.append(sum(array.nbytes for array in jax.live_arrays()))
            yield X

    stats = quant.collect_statistics(MODEL, batches())
    assert held[1] <= held[0]
    assert_array_equal(stats.histogram("W")[0], 100 * of(X).histogram("W")[0])


@pytest.mark.parametrize("percentile", [90, 99.9, 99.999, 100])
def test_percentiles_match_numpy_to_a_bin(percentile):
    x = np.random.default_rng(1).standard_t(4, SIZE)
    expected = np.percentile(x, [100 - percentile, percentile])
    assert of(x).range("W", percentile=percentile) == pytest.approx(expected, rel=0.008)


def test_the_least_squared_error_is_that_of_a_search_on_the_values():
    x = np.abs(np.random.default_rng(1).laplace(size=SIZE))
    best = min(squared_error(x, 0, high) for high in np.linspace(0.3, 1, 60) * x.max())
    assert squared_error(x, *of(x).range("W", "mse")) <= 1.02 * best


def test_entropy_clips_an_outlier_but_not_for_the_zeros_of_a_relu():
    even = np.linspace(0, 6, SIZE // 11)
    after_relu = np.concatenate([even, np.zeros(SIZE - len(even))])
    assert of(after_relu).range("W", "entropy") == pytest.approx((0, 6), rel=0.01)
    with_outlier = np.append(np.random.default_rng(1).normal(size=SIZE - 1), 500)
    assert 3 < of(with_outlier).range("W", "entropy")[1] < 10


def test_entropy_does_not_clip_most_of_a_spiky_histogram():
    assert bins_to_keep(np.array([0, 10, 0, 0, 0, 0, 30, 60.0]), levels=2) == 8


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=4, max_size=4))
def test_every_range_lies_within_the_extremes(values):
    stats = of(values)
    least, greatest = stats.range("W", "minmax")
    for method in METHODS:
        low, high = stats.range("W", method)
        assert least <= low <= high <= greatest


def test_metrics_come_with_the_statistics_and_merge(tmp_path):
    metrics = [
        "acc",
        metrix.Perplexity(from_logits=True),
        metrix.F1(num_classes=6, average="macro"),
    ]
    whole, first, second = (
        quant.collect_statistics(MODEL, [(X[rows], Y[rows])], metrics)
        for rows in (slice(48), slice(16), slice(16, 48))
    )
    assert whole.metrics == pytest.approx(metrix.score(MODEL, [(X, Y)], metrics).metrics)
    assert first.merge(second).metrics == pytest.approx(whole.metrics)
    assert of(X).merge(first).metrics == first.metrics
    for name, part in (("first", first), ("second", second)):
        part.save(tmp_path / name)
    loaded = quant.Statistics.load(tmp_path / "first")
    for other in (second, quant.Statistics.load(tmp_path / "second")):
        assert loaded.merge(other).metrics == pytest.approx(whole.metrics)


def test_metrics_that_cannot_merge_are_an_error_and_leave_the_ranges():
    a, b = (quant.collect_statistics(MODEL, [(X, Y)], metrix.TopKAccuracy(top_k=k)) for k in (2, 3))
    assert contents(a.merge(b)) == contents(of(X, X))
    with pytest.raises(ValueError, match="'top_k_accuracy_2', 'top_k_accuracy_3' could not be"):
        _ = a.merge(b).metrics


def test_labels_never_cost_the_ranges():
    assert quant.collect_statistics(MODEL, [(X, X @ W)]).metrics == {}
    stats = quant.collect_statistics(MODEL, [(X, Y + 6)])
    assert contents(stats) == contents(of(X))
    assert "48 rows" in str(stats)
    with pytest.raises(metrix.InvalidInputError, match="48 rows"):
        _ = stats.metrics


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: of(), "no examples"),
        (lambda: quant.collect_statistics(MODEL, [Batch(X, mask=np.zeros(48))]), "no examples"),
        (lambda: of(X).range("w"), "did you mean 'W'"),
        (lambda: of(X).range("W", "kl"), "'entropy'"),
        (lambda: of(X).range("W", percentile=0.999), "over 50"),
        (lambda: of(X).range("W", "mse", percentile=99), "would do nothing"),
        (lambda: quant.quantize_model(MODEL, method="percentile"), "would do nothing"),
        (lambda: quant.quantize_model(MODEL, of(X), embeddings="int8"), "no embedding table"),
        (lambda: of(X).merge(quant.collect_statistics(lambda x: x @ W[:, :2], [X])), "another"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
