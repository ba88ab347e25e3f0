"""Compiled programs stay few, and a process that cannot run them says so."""

import multiprocessing
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import metrix
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles", "xla_route")


@pytest.mark.parametrize("axis", [-1, 1])
def test_pictures_of_any_size_share_a_few_programs(rng, compilations, axis):
    metric, wanted = metrix.create(["psnr", "ssim"], data_range=1, channel_axis=axis), []
    paper = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    for size in range(17, 33):
        original = 100 + rng.random((size, 49 - size, 3))
        restored = original + rng.normal(0, 0.01 * size, original.shape)
        metric.update(*(np.moveaxis(x[None], -1, axis) for x in (original, restored)))
        psnr = peak_signal_noise_ratio(original, restored, data_range=1)
        wanted.append([psnr, structural_similarity(original, restored, data_range=1, **paper)])
    assert_close(metric.get()[1], np.mean(wanted, axis=0))
    assert len(compilations) <= 3


def test_a_head_on_the_host_shares_a_few_programs(rng, compilations):
    metric, losses = metrix.Collection(ce=metrix.CrossEntropy(from_logits=True), step="mean"), []
    kernel = rng.normal(size=(4, 7)).astype("f4")
    for length in range(9, 17):
        hidden, labels = rng.normal(size=(2, length, 4)), rng.integers(7, size=(2, length))
        metric.update(labels, metrix.LinearHead(hidden, kernel), mask=[0, 1], step=length)
        losses += list(-log_softmax(hidden[1] @ kernel, 1)[np.arange(length), labels[1]])
    assert_close(metric.get()[1], [np.mean(losses), 12.5])
    assert len(compilations) <= 4


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the process's memory maps")
def test_programs_for_shapes_that_cannot_be_padded_are_freed(monkeypatch):
    monkeypatch.setattr("metrix._engine.programs._MAX_HOST_SHAPES", 3)
    metric, maps = metrix.from_function(lambda _, preds: preds.sum(axis=1)), []
    for width in range(2, 14):
        metric.update(None, np.ones((1, width), "f4"))
        assert metric.get()[1] == (2 + width) / 2
        maps.append(Path("/proc/self/maps").read_text().count("\n"))
    assert maps[-1] - maps[3] < (maps[3] - maps[0])


def test_many_members_close_their_windows_with_one_program(compilations):
    metric = metrix.Collection({f"m{n}": metrix.Mean() for n in range(300)})
    metric.update(**{f"m{n}": float(n) for n in range(300)})
    metric.reset_local()
    assert list(metric.result().values()) == list(range(300))
    assert len(compilations) <= 2


def test_padding_a_batch_on_an_explicit_mesh():
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,))
    rows = jax.device_put(np.arange(8.0, dtype="f4"), jax.NamedSharding(mesh, jax.P("data")))
    padded, mask = metrix.pad_batch(rows, 6)
    assert metrix.evaluate("mean", None, padded, mask=mask) == 3.5


def _report_use(pipe):
    answers = [metrix.evaluate("mae", [1], [3])]
    try:
        metrix.evaluate(metrix.from_function(lambda labels, preds: preds), [1], [3])
    except RuntimeError as error:
        answers.append(str(error))
    pipe.send(answers)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_keeps_to_numpy_and_raises_where_it_would_hang():
    assert metrix.evaluate("mse", [1], [3]) == 4
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_report_use, args=[theirs])
    child.start()
    value, error = ours.recv() if ours.poll(60) else (None, "it hangs")
    child.kill()
    assert value == 2
    assert 'start workers by "spawn"' in error
