"""Short work on the host compiles nothing, and a long stream moves to XLA."""

import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import metrix
from metrix._engine import numpy_route
from tests.core.test_interrupts import after_each_interrupt

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_first_evaluation_does_not_even_start_jax():
    script = """
import jax, metrix
assert metrix.evaluate(["acc", "f1", "auroc"], [0, 1], [[0.9, 0.1], [0.2, 0.8]])["auroc"] == 1
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once it has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("rows", [3000, 50_000])
def test_a_stream_compiles_once_it_is_long(convert, rows, rng, compilations, monkeypatch):
    monkeypatch.setattr(numpy_route, "BUDGET", 2**23)
    values = rng.standard_normal((40, rows), "f4") + 5
    batches, metric = jax.block_until_ready(list(map(convert, values))), metrix.Std(name=f"{rows}")
    jax.clear_caches()
    compilations.clear()
    metric.update(None, batches[0])
    np.testing.assert_allclose(metric.get()[1], values[0].std(dtype="f8"), 1e-6)
    assert compilations == []
    for batch in batches[1:]:
        metric.update(None, batch)
    np.testing.assert_allclose(metric.get()[1], values.std(dtype="f8"), 1e-6)
    assert len(compilations) == 1


def test_one_large_batch_leaves_later_short_work_uncompiled(compilations, monkeypatch):
    monkeypatch.setattr(numpy_route, "BUDGET", 2**22)
    assert metrix.evaluate("sum", None, np.ones(100_000, "f4")) == 100_000
    compilations.clear()
    assert metrix.evaluate("sum", None, np.ones(5000, "f4")) == 5000
    assert compilations == []


def test_groups_that_are_summarized_in_turn_compile_one_program(rng, compilations):
    metric = metrix.PerGroup(metrix.FrechetDistance(num_features=2), 2)
    for _ in range(2):
        metric.update(*rng.random((2, 20, 2), "f4"), group=np.arange(20) % 2)
        metric.get()
    assert len(compilations) == 1


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_numpy_needs_less_memory_than_the_class_scores(dtype, rng):
    logits, labels = rng.random((10_000, 500), "f4").astype(dtype), rng.integers(500, size=10_000)
    metric = metrix.CrossEntropy(from_logits=True)
    tracemalloc.start()
    try:
        metric.update(labels, logits)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < logits.nbytes
    losses = -log_softmax(logits.astype("f8"), 1)[np.arange(10_000), labels]
    np.testing.assert_allclose(metric.get()[1], losses.mean(), 1e-6)


def test_ssim_leaves_a_large_picture_to_xla(compilations, monkeypatch):
    monkeypatch.setattr(numpy_route, "BUDGET", 2**23)
    picture = np.ones((1, 300, 400), "f4")
    metrix.evaluate("psnr", picture, picture / 2, data_range=1, channel_axis=None)
    assert compilations == []
    assert metrix.evaluate("ssim", picture, picture, data_range=1, channel_axis=None) == 1
    assert len(compilations) == 1


def test_users_code_gets_jax_arrays_beside_a_built_in_metric():
    class Doubled(metrix.Mean):
        def summarize(self, rows):
            return metrix.accumulators.Average.of(rows.values.at[:].multiply(2), rows.weights)

    assert metrix.evaluate([Doubled(), "mean"], None, [1, 2]) == {"doubled": 3, "mean": 1.5}


@pytest.mark.parametrize("rows", [10, 10_000])
def test_the_caller_may_overwrite_a_batch_whose_rows_are_kept(rows):
    metric, values = metrix.Quantile(exact=True), np.full(rows, 3.0)
    metric.update(None, values)
    values[:] = 7
    assert metric.get()[1] == 3


def test_an_interrupted_update_counts_for_all_members_or_none():
    metric, batch = metrix.create(["sum", metrix.Sum(name="again")]), np.ones(5000, "f4")
    metric.update(None, batch)
    before = 5000
    for _ in after_each_interrupt(lambda: metric.update(None, batch), stride=29):
        first, second = metric.get_global()[1]
        assert first == second
        assert first - before in (0, 5000)
        before = first
