"""How batches reach the kernels: who owns the memory, and how much is compiled."""

import gc
import threading
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metrix
from metrix._engine import host_memory

pytestmark = pytest.mark.usefixtures("quick_compiles", "xla_route")


@partial(jax.jit, static_argnums=0)
def slow(size):
    """Two rows of equal scores, after some products of this size."""
    x = jax.random.uniform(jax.random.key(0), (size, size))
    for _ in range(8):
        x = x @ x / size
    return jnp.ones((2, 3)) * (x.min() >= 0)


def hits(labels, scores, k):
    own = np.take_along_axis(scores, labels[:, None], 1)
    return int(((scores > own).sum(1) < k).sum())


@pytest.mark.parametrize("shape", [(8, 10), (100, 1000), (600, 1000)])
def test_host_arrays_may_be_overwritten_at_any_alignment(rng, shape):
    metric, wanted = metrix.TopKAccuracy(5), 0
    memory = host_memory.aligned_empty((np.prod(shape) + 16,), np.dtype("f4"))
    for offset in (0, 1, 7, 15):
        scores = memory[offset : offset + np.prod(shape)].reshape(shape)
        scores[:], labels = rng.normal(size=shape), rng.integers(shape[1], size=shape[0])
        scores[np.arange(shape[0]), labels] += 2
        wanted += hits(labels, scores, 5)
        metric.update(labels, scores)
        memory[:], labels[:] = np.nan, -1
    assert (metric.sum_metric, metric.num_inst) == (wanted, 4 * shape[0])


@pytest.mark.parametrize("size", [4, 100_000])
def test_jax_arrays_may_be_donated_or_deleted(size):
    metric, step = metrix.Mean(), jax.jit(lambda x: x + 1, donate_argnums=0)
    values = jnp.zeros(size)
    for _ in range(5):
        metric.update(None, values)
        values = step(values)
    values.delete()
    assert metric.get() == ("mean", 2.0)


def test_update_never_waits_for_a_jax_array():
    metric = metrix.create([metrix.TopKAccuracy(2), metrix.CrossEntropy(from_logits=True)])
    large = np.zeros(600, int), np.ones((600, 1000), "f4")

    def returns_first(size):
        pending = slow(size)
        metric.update(np.zeros(2, int), pending)
        metric.update(*large)
        metric.reset_local()
        return not pending.is_ready()

    # An update that waits never returns first, however long the array takes.
    assert any(map(returns_first, [8, 8, 512, 512, 1024, 2048]))
    assert metric.get_global()[1][0] == 1


def test_host_batches_of_every_size_compile_little(compilations):
    metric = metrix.TopKAccuracy(7)
    for size in range(1, 101):
        metric.update(np.zeros(size, int), np.ones((size, 10), "f4"))
    assert metric.num_inst == 5050
    assert len(compilations) == 1


def test_large_host_batches_and_class_counts_compile_little(rng, compilations):
    metric, wanted = metrix.TopKAccuracy(6), 0
    shapes = [(rows, 512) for rows in range(200, 2000, 61)] + [(5, n) for n in range(7, 60)]
    for shape in shapes:
        labels, scores = rng.integers(shape[1], size=shape[0]), rng.normal(size=shape).astype("f4")
        metric.update(labels, scores)
        wanted += hits(labels, scores, 6)
    assert metric.sum_metric == wanted
    assert len(compilations) <= 10


def test_jax_batches_compile_once_for_each_shape(compilations):
    batches = [jax.device_put((np.zeros(n, "i4"), np.ones((n, 999), "f4"))) for n in (20, 30)]
    for _ in range(2):
        metric = metrix.create(["acc", "top_k_acc_8"])
        for batch in batches * 2:
            metric.update(*batch)
        assert metric.get()[1] == [1, 1]
    assert len(compilations) == 2


def test_one_program_serves_an_update_of_several_metrics(compilations):
    metric = metrix.create(["acc", "top5", metrix.CrossEntropy(from_logits=True)])
    metric.update(*jax.device_put((np.zeros(61, "i4"), np.ones((61, 1003), "f4"))))
    assert (metric.get_global()[1][0], len(compilations)) == (1, 1)


def test_memory_is_constant_even_if_nobody_reads():
    metric, batches = metrix.Mean(), (np.ones(3), jnp.ones(20_000))

    def held_after(updates):
        for _ in range(updates):
            for batch in batches:
                metric.update(None, batch)
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (arrays, size), (later_arrays, later_size) = held_after(1500), held_after(3000)
    finally:
        tracemalloc.stop()
    assert later_arrays <= arrays
    assert later_size < size + 100_000


def test_members_are_reset_together():
    metric = metrix.create([metrix.Sum(name=name) for name in "abc"])
    first, reset = metric.metrics[0], metric.metrics[0].reset
    other = threading.Thread(target=metric.update, args=(None, np.ones(1)))
    metric.update(None, np.ones(1))
    first.reset = lambda: (reset(), other.start(), other.join(0.2))
    metric.reset()
    other.join()
    assert metric.get()[1] == [1, 1, 1]


def test_threads_lose_no_row():
    metric, failures = metrix.create(["sum", "mean"]), []
    batches = [np.ones(5), jnp.ones(20_000), np.ones(20_000, "f4")]

    def work(batch):
        try:
            for step in range(60):
                metric.update(None, batch)
                if step % 7 == 0:
                    metric.reset_local()
                total, mean = metric.get_global()[1]
                assert (total % 5, mean) == (0, 1)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=[batch]) for batch in batches * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert metric.get_global()[1] == [2 * 60 * 40_005, 1]
