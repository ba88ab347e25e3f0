"""PyTorch tensors that JAX reads in place. Without a GPU, the CPU's tensors are sent that way."""

import os

import jax
import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, mean_absolute_error

import metrix
from metrix._engine import convert, tensors

pytestmark = pytest.mark.usefixtures("quick_compiles")

DEVICE = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"


@pytest.fixture
def tensor(monkeypatch):
    """Makes tensors. Any that a metric takes to the host fails the test."""
    if DEVICE == "cpu":
        monkeypatch.setattr(tensors, "_PLATFORMS", {"cpu": jax.default_backend()})
    monkeypatch.setattr(tensors, "on_host", lambda _: pytest.fail("a tensor went to the host"))
    return lambda values, **options: torch.tensor(values, device=DEVICE, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn])
def test_scores_with_gradients_and_a_mask_of_integers(tensor, rng, dtype):
    labels, keep = rng.integers(5, size=(4, 9)), rng.integers(2, size=(4, 9))
    logits = tensor(rng.normal(size=(4, 10, 5)), requires_grad=True).to(dtype)[:, 1:]
    best = logits.detach().float().numpy(force=True).argmax(-1)
    metric = metrix.Accuracy()
    metric.update(tensor(labels), logits, tensor(keep << 32))
    assert metric.get()[1] == pytest.approx(accuracy_score(labels[keep > 0], best[keep > 0]))
    state = metric.accumulate(metric.init(), tensor(labels), logits, tensor(keep > 0))
    assert metric.compute(state) == dict(metric.get_name_value())


def test_64_bit_numbers_are_not_narrowed(tensor):
    accuracy = metrix.Accuracy(on_invalid="skip")
    accuracy.update(tensor([2**32 + 1, 1]), tensor([[0.0, 1.0], [1.0, 0.0]]))
    assert (accuracy.get()[1], sum(accuracy.invalid_counts().values())) == (0.0, 1)
    error, total = metrix.MAE(), metrix.Sum()
    error.update(tensor([1e9 + 0.25], dtype=torch.float64), np.array([1e9]))
    total.update(None, tensor(2**40 + 1))
    assert (error.get()[1], total.get()[1]) == (0.25, 2**40 + 1)


def test_memory_is_shared_yet_may_be_overwritten_after_update(tensor, rng):
    labels, preds = rng.normal(size=(2, 6, 2**20)).astype(np.float32)
    metric, buffers = metrix.MAE(), (tensor(labels[0]), tensor(preds[0]))
    assert tensors.in_place(buffers[0]).lend().unsafe_buffer_pointer() == buffers[0].data_ptr()
    for batch in zip(labels, preds, strict=True):
        for buffer, values in zip(buffers, batch, strict=True):
            buffer.copy_(torch.from_numpy(values))
        metric.update(*buffers)
        buffers[1].fill_(np.nan)
    assert metric.get()[1] == pytest.approx(mean_absolute_error(labels.T, preds.T), rel=1e-5)


def test_beside_a_jax_array_on_other_devices(tensor):
    mesh = jax.sharding.Mesh(jax.devices()[-2:], "rows")
    preds = jax.device_put(np.array([1, 0, 1, 1]), jax.NamedSharding(mesh, jax.P("rows")))
    metric = metrix.Accuracy()
    metric.update(tensor([9, 1, 1, 1, 1])[1:], preds)
    assert metric.get()[1] == 0.75


def test_a_linear_head_beside_scalars(tensor, rng):
    hidden, kernel, labels = rng.normal(size=(9, 4)), rng.normal(size=(4, 3)), np.arange(9) % 3
    metrics = metrix.Collection(accuracy=metrix.Accuracy(), loss=metrix.Mean())
    weights = tensor(kernel.T.copy(), dtype=torch.float32)
    metrics.update(tensor(labels), metrix.LinearHead(tensor(hidden), weights.T), loss=tensor(0.5))
    weights.zero_()
    expected = accuracy_score(labels, (hidden @ kernel).argmax(1))
    assert metrics.result() == pytest.approx({"accuracy": expected, "loss": 0.5})


def test_bad_tensors_are_refused(tensor):
    with pytest.raises(TypeError, match="preds must hold real numbers"):
        metrix.MAE().update(tensor([1.0]), tensor([1j]))
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        metrix.MAE().update(tensor([1, 2]), tensor([1, 2, 3]))


def test_models_still_get_numpy(monkeypatch):
    monkeypatch.setitem(tensors._PLATFORMS, "cpu", "cpu")
    assert type(convert.from_torch(torch.ones(2, device=DEVICE))) is np.ndarray


@pytest.fixture
def settings(monkeypatch):
    """Stands in for PyTorch on four GPUs. Calling it gives what JAX would read as it starts."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    option = "jax_cuda_visible_devices"
    yield lambda: (os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), jax.config.values[option])
    jax.config.update(option, "all")


@pytest.mark.parametrize(
    ("environment", "current", "expected"),
    [
        ({}, 1, ("false", "all")),
        ({"WORLD_SIZE": "8", "RANK": "5", "LOCAL_RANK": "1"}, 3, ("false", "3")),
        ({"WORLD_SIZE": "8", "RANK": "5", "LOCAL_RANK": "2"}, 0, ("false", "2")),
        ({"WORLD_SIZE": "8", "RANK": "5"}, 0, ("false", "1")),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, 0, ("true", "all")),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}, 0, (None, "all")),
    ],
)
def test_jax_leaves_pytorch_its_gpus(monkeypatch, settings, environment, current, expected):
    os.environ.update(environment)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    metrix.MAE().update([1.0], [2.0])
    assert settings() == expected


@pytest.mark.parametrize(
    "start",
    [
        lambda: metrix.MAE().init(),
        lambda: metrix.sync(metrix.MAE()),
        lambda: metrix.pad_batch(np.ones(1)),
    ],
)
def test_so_does_whatever_else_may_start_jax(settings, start):
    start()
    assert settings() == ("false", "all")


def test_without_pytorch_on_a_gpu_nothing_is_set(monkeypatch, settings):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    os.environ.update(WORLD_SIZE="2", RANK="1")
    metrix.MAE().update([1.0], [2.0])
    assert settings() == (None, "all")
