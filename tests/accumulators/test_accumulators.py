import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from metrix._kernels import limbs
from metrix.accumulators import (
    Average,
    Comoments,
    Count,
    Extremes,
    Histogram,
    Moments,
    Sum,
    Weights,
    merge,
)

ROWS = 12
values = arrays(
    np.float32, ROWS, elements=st.integers(-(10**7), 10**7).map(lambda n: np.float32(n / 1000))
)
weights = arrays(
    np.float32, ROWS, elements=st.sampled_from(list(np.float32([0.1, 0.7, 1, 3, 1000])))
)
masks = arrays(bool, ROWS)


def everything(rows):
    return Weights(jnp.ones(rows, bool))


@jax.jit
def summarize(x, y, keep, weight):
    rows = Weights(keep, weight)
    return Average.of(x, rows), Comoments.of(x, y, rows), Extremes.of(x, rows)


@given(values, values, masks, weights, st.booleans())
def test_merged_halves_match_numpy(x, y, first, weight, on_host):
    halves = [summarize(np.where(keep, x, np.nan), y, keep, weight) for keep in (first, ~first)]
    average, comoments, extremes = merge(*(jax.device_get(halves) if on_host else halves))
    covariance = np.cov(x.astype(float), y.astype(float), aweights=weight.astype(float), ddof=0)
    spread = np.sqrt(covariance.diagonal().prod())
    mean = np.average(x.astype(float), weights=weight.astype(float))
    assert average.value == pytest.approx(mean, rel=1e-6, abs=1e-6)
    assert comoments.x.mean == pytest.approx(mean, abs=1e-6 * (1 + np.sqrt(covariance[0, 0])))
    assert comoments.x.variance == pytest.approx(covariance[0, 0], rel=1e-6, abs=1e-9)
    assert comoments.covariance == pytest.approx(covariance[0, 1], abs=1e-6 * spread + 1e-9)
    assert (extremes.minimum, extremes.maximum) == (x.min(), x.max())


@given(st.lists(st.integers(0, 2**60 - 1), min_size=1, max_size=8))
def test_counts_are_exact_to_two_to_the_63(counts):
    total = Count.empty()
    for count in counts:
        total = jax.jit(merge)(total, Count(limbs.of(np.int64(count))))
    assert total.value == sum(counts)


def test_a_sum_survives_cancellation_within_a_batch():
    assert Sum.of(jnp.array([1e12, 0.25, -1e12]), everything(3)).value == 0.25


def test_a_million_equal_terms_do_not_drift():
    tenth = Sum.of(jnp.array([0.1]), everything(1))
    looped = jax.lax.fori_loop(0, 10**6, lambda _, total: total.merge(tenth), Sum.empty())
    at_once = Sum.of(jnp.full(10**6, 0.1), everything(10**6))
    expected = float(np.float32(0.1)) * 10**6
    assert [looped.value, at_once.value] == pytest.approx([expected] * 2, rel=1e-12)


@pytest.mark.parametrize("weight", [None, jnp.array([0.3, 2.0])])
def test_infinities_stay_infinite(weight):
    total = Sum.of(jnp.array([1.0, jnp.inf]), Weights(jnp.ones(2, bool), weight))
    assert total.merge(total).value == np.inf


@pytest.mark.parametrize("bins", [7, 5000])
@pytest.mark.parametrize("weighted", [False, True])
def test_histograms_match_bincount(bins, weighted):
    rng = np.random.default_rng(0)
    index = rng.choice([-1, 0, 3, bins - 1, bins], (3, 40))
    keep, weight = rng.random((3, 40)) < 0.8, rng.random((3, 40), np.float32)

    @jax.jit
    def add(table, index, keep, weight):
        return merge(table, Histogram.of(index, Weights(keep, weight if weighted else None), bins))

    table = Histogram.empty(bins)
    for batch in zip(index, keep, weight, strict=True):
        table = add(table, *batch)
    counted = keep & (index >= 0) & (index < bins)
    expected = np.bincount(index[counted], weight[counted] if weighted else None, bins)
    np.testing.assert_allclose(table.value, expected, rtol=1e-9)
    assert table.value.dtype == expected.dtype


def test_a_small_batch_does_not_copy_a_large_histogram():
    def add(table, index):
        return merge(table, Histogram.of(index, everything(32), 10**6))

    lowered = jax.jit(add, donate_argnums=0).lower(Histogram.empty(10**6), jnp.arange(32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 10**5


def test_a_bare_array_is_no_state():
    with pytest.raises(TypeError, match=r"metrix\.accumulators"):
        merge({"n": np.zeros(2)}, {"n": np.zeros(2)})


def test_empty_accumulators_read_nan():
    readings = Average.empty().value, Moments.empty().mean, Extremes.empty().minimum
    assert np.isnan(readings).all()
