import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import metrix
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_frechet_distance_of_streams_of_different_lengths(rng):
    mixing = rng.normal(size=(2, 16, 16))
    real, generated = rng.normal(size=(300, 16)) @ mixing[0] + 1e4, rng.normal(size=(200, 16))
    generated = (generated @ mixing[1] + 1e4).astype("f4")
    metric = metrix.FrechetDistance(num_features=16)
    metric.update(real[:100], generated[:150])
    metric.reset_local()
    metric.update(None, jnp.asarray(generated[150:]))
    assert np.isnan(metric.get()[1])
    metric.update(real[100:], None)

    a, b = np.cov(real.T), np.cov(generated.T)
    gap = real.mean(0) - generated.mean(0, "f8")
    wanted = gap @ gap + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert_close(metric.get_global()[1], wanted)
    with pytest.raises(ValueError, match=r"real features are \(3, 4\), not \(rows, 16\)"):
        metric.update(np.zeros((3, 4)), None)


def test_frechet_distance_by_group_and_of_lists_of_batches(rng):
    (real, generated), group = rng.normal(size=(2, 40, 2)), np.arange(40) % 2
    first = metrix.FrechetDistance(num_features=2)
    metric = metrix.PerGroup(first, 3)
    for rows in (slice(10), slice(10, None)):
        metric.update(real[rows], generated[rows], group=group[rows])
        metric.reset_local()
    first.update([real[:10:2], real[10::2]], None)
    first.update([], generated[::2])
    assert_close(metric.result()["frechet_distance_by_group/0"], first.get()[1])
