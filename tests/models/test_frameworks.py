"""Scoring a model never changes it, whichever library it is written in."""

import collections
import copy
import functools
import time
import types

import jax
import numpy as np
import pytest
import torch
import transformers

import metrix
from metrix import quant

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Half of the rows are of class 0, so that a batch's own statistics would move the answers.
Y = np.arange(32) % 2 * (np.arange(32) % 4)
X = 5 * np.eye(4, dtype=np.float32)[Y]
TENSORS = [(torch.from_numpy(X), Y)]


@pytest.fixture
def net():
    """A module in training mode, but for one part. It is always right in evaluation mode."""
    frozen = torch.nn.BatchNorm1d(4).eval()
    return torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.9), frozen)


def snapshot(net):
    state = {name: value.tolist() for name, value in net.state_dict().items()}
    return state, [module.training for module in net.modules()], torch.is_grad_enabled()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: net.forward,
        lambda net: lambda x: net(x),
        lambda net: functools.partial(lambda parts, x: parts["net"](x), {"net": net}),
    ],
)
def test_a_pytorch_module_runs_in_evaluation_mode_and_is_left_as_it_was(net, wrap):
    before, needs_gradient = snapshot(net), []
    net[2].register_forward_hook(lambda _, x, y: needs_gradient.append(y.requires_grad))
    assert metrix.score(wrap(net), TENSORS).metrics == {"accuracy": 1}
    assert metrix.compare(wrap(net), wrap(net), TENSORS).snr_db == np.inf
    assert (snapshot(net), set(needs_gradient)) == (before, {False})


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_pytorch_module_is_restored_after_an_exception(net, error):
    def fail(*_):
        raise error

    before = snapshot(net)
    net[1].register_forward_hook(fail)
    with pytest.raises(error):
        metrix.score(net, TENSORS)
    assert snapshot(net) == before


@pytest.mark.parametrize(
    "call",
    [
        quant.quantize_model,
        lambda net: quant.quantize_model(net.forward),
        lambda net: quant.collect_statistics(net, TENSORS),
        lambda net: quant.collect_statistics(lambda x: net(torch.from_numpy(x)), [X]),
        lambda net: quant.collect_statistics(lambda x: net(torch.as_tensor(x)), [X]),
        lambda net: quant.collect_statistics(lambda x: net(x), TENSORS),
        lambda net: quant.tune(net, "statistics.json", TENSORS, max_drop=0.1),
    ],
)
def test_quantizing_a_pytorch_module_is_refused_with_advice_for_pytorch(net, call):
    before = snapshot(net)
    with pytest.raises(TypeError, match=r"torch\.onnx\.export"):
        call(net)
    assert snapshot(net) == before


def test_a_function_of_a_pytorch_module_is_compared_with_a_quantized_model():
    layer, weight = identity(torch.float32), np.eye(4, dtype=np.float32)
    int8 = quant.quantize_model(lambda x: x @ weight)
    report = metrix.compare(lambda x: layer(torch.from_numpy(x)), int8, [(X, Y)])
    assert (report.agreement, report.weight_bytes.baseline) == (1, weight.nbytes)


@pytest.mark.usefixtures("needs_nnx")
def test_an_nnx_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(4, 4, kernel_init=lambda *_: jax.numpy.eye(4), rngs=rngs)
    net = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.9, rngs=rngs), linear)
    before = copy.deepcopy(net)
    assert metrix.score(net, [(X, Y)]).metrics == {"accuracy": 1}
    assert (jax.jit(quant.quantize_model(net))(X).argmax(axis=1) == Y).all()
    assert nnx.graphdef(net) == nnx.graphdef(before)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), *map(nnx.state, (net, before))))


class QueuedTensor(np.ndarray):
    """Stands in for a CUDA tensor whose kernels are still running."""

    is_cuda, device = True, "cuda:1"


class ModelOutput(collections.OrderedDict):
    """Like Hugging Face's outputs, it is a mapping that JAX doesn't look into."""


@pytest.mark.parametrize(
    "wrap", [lambda y: y, lambda y: ModelOutput(y=y), lambda y: types.SimpleNamespace(logits=y)]
)
def test_the_clock_runs_until_a_cuda_model_has_finished(monkeypatch, wrap):
    waits = {"cuda:1": 0.02}
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: time.sleep(waits[device]))
    result = metrix.score(lambda x: wrap(x.view(QueuedTensor)), [X, X])
    assert result.examples_per_second <= len(X) / 0.02


def identity(dtype):
    layer = torch.nn.Linear(4, 4, bias=False, dtype=dtype)
    torch.nn.init.eye_(layer.weight)
    return layer


class Adding(torch.nn.Module):
    def forward(self, x, offset):
        return torch.add(x, offset)


class Picking(torch.nn.Module):
    def forward(self, batch):
        return torch.add(batch["x"], batch["offset"])


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (torch.nn.LayerNorm(4), X.astype(np.float64)),
        (torch.nn.LayerNorm(4, dtype=torch.bfloat16), X),
        (identity(torch.bfloat16), torch.from_numpy(X)),
        (identity(torch.float32), torch.from_numpy(X).double()),
        (torch.nn.LayerNorm(4), jax.numpy.asarray(X, "bfloat16")),
        (torch.nn.Embedding.from_pretrained(torch.eye(4)), Y.astype(np.uint16)),
        (Adding(), (X, np.ones(1))),
        (Adding(), {"offset": np.ones(1), "x": X}),
        (torch.nn.DataParallel(Adding()), {"offset": np.ones(1), "x": X}),
        (Picking(), {"offset": np.ones(1), "x": X}),
    ],
)
def test_a_pytorch_module_takes_numpy_batches_in_the_form_that_it_declares(module, inputs):
    assert metrix.score(module, [(inputs, Y)]).metrics == {"accuracy": 1}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (torch.from_numpy, X),
        (lambda x: torch.as_tensor(x * np.sign(x.size)), X),
        (lambda batch: batch["x"].relu(), {"x": torch.from_numpy(X)}),
        (lambda x: torch.relu(x.__imul__(-1)), -X),
    ],
)
def test_a_pytorch_module_that_takes_a_batch_as_it_is_gets_it_so(function, inputs):
    report = metrix.compare(Calling(function), Calling(function), [(inputs, Y)] * 2)
    assert report.metrics["accuracy"].baseline == report.metrics["accuracy"].candidate == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_pytorch_modules_size_counts_tied_weights_once_and_packed_ones_too():
    net = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    int8 = torch.ao.quantization.quantize_dynamic(net)
    tied = copy.deepcopy(net)
    tied[1].weight = tied[0].weight
    candidates = {"tied": lambda x: tied(x), "int8": int8, "two": lambda x: tied(net(x))}
    sizes = {name: it.weight_bytes for name, it in metrix.compare(net, candidates, TENSORS).items()}
    assert sizes == {"tied": (128, 64), "int8": (128, 2 * 16), "two": (128, None)}


def test_a_module_that_caches_in_evaluation_mode_is_scored_as_it_is_after_training():
    sizes = {"hidden_sizes": [8] * 3, "key_dim": [4] * 3, "num_attention_heads": [1] * 3}
    config = transformers.LevitConfig(image_size=64, depths=[1] * 3, **sizes)
    levit = transformers.LevitModel(config).encoder.stages[0].layers[0].module
    x = torch.randn(4, 16, 8)
    metrix.score(levit, [x])
    with torch.no_grad():
        levit.attention_biases.normal_(std=10)
    fresh = copy.deepcopy(levit)
    fresh.attention_bias_cache = {}
    assert levit.training
    assert metrix.compare(fresh, levit, [x]).snr_db == np.inf


@pytest.mark.parametrize(
    "loop",
    [
        {"train": lambda self: pytest.fail("trained")},
        {"train": lambda self, epochs=10: pytest.fail("trained")},
        {"eval": lambda self, loader: pytest.fail("evaluated")},
    ],
)
def test_a_loop_that_is_named_like_a_mode_is_not_run(loop):
    own = type("Own", (torch.nn.Dropout,), loop)(0.9)
    for module in (own, torch.nn.Sequential(own)):
        assert metrix.score(module, TENSORS).metrics == {"accuracy": 1}
        assert module.training
        assert own.training


def test_an_exported_module_runs_though_it_has_no_modes():
    exported = torch.export.export(torch.nn.LayerNorm(4), (TENSORS[0][0],)).module()
    assert metrix.score(exported, TENSORS).metrics == {"accuracy": 1}


def size_of(module, x):
    return metrix.compare(module, module, [x]).weight_bytes.candidate


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_weights_count_wherever_pytorch_keeps_them():
    lstm = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(64, 64)})
    int8 = torch.ao.quantization.quantize_dynamic(lstm)["lstm"]
    # It has two matrices of codes, and two float biases.
    assert size_of(int8, torch.ones(2, 3, 64)) == pytest.approx(2 * 256 * (64 + 4), rel=0.01)

    net, x = torch.nn.Sequential(torch.nn.Linear(64, 64)).eval(), torch.ones(2, 64)
    half, int8 = (
        torch.ao.quantization.quantize_dynamic(net, dtype=it) for it in (torch.half, torch.qint8)
    )
    for module, each in ((net, 4), (half, 2), (int8, 1)):
        forms = module, torch.jit.script(module), torch.jit.freeze(torch.jit.trace(module, x))
        for form in (*forms, torch.jit.optimize_for_inference(torch.jit.script(module))):
            assert size_of(form, x) == 64 * (64 * each + 4)

    plain = Calling(lambda x: x @ plain.weight)
    plain.weight = torch.eye(64).to_sparse_csr()
    assert size_of(plain, x) == 65 * 8 + 64 * (8 + 4)


def test_devices_are_refused_for_a_pytorch_module(net):
    with pytest.raises(ValueError, match="runs where its weights lie"):
        metrix.score(net, TENSORS, devices=2)
