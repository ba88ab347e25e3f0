import collections
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, top_k_accuracy_score

import metrix
from metrix import Batch, quant
from metrix._scoring import stopwatch
from tests.models.onnx_graphs import linear_net

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 8)).astype(np.float32)
Y = np.where(RNG.random(50) < 0.6, X.argmax(1), RNG.integers(0, 8, 50))
RIGHT = X.argmax(1) == Y


def same(x):
    return x


def cut(size):
    return [(X[at : at + size], Y[at : at + size]) for at in range(0, len(X), size)]


@pytest.mark.parametrize("size", [7, 50])
def test_the_defaults_match_scikit_learn(size):
    result = metrix.score(same, iter(cut(size)))
    assert result.metrics == {
        "accuracy": accuracy_score(Y, X.argmax(1)),
        "top_k_accuracy_5": top_k_accuracy_score(Y, X, k=5, labels=range(8)),
    }
    assert result.num_examples == 50
    assert f"accuracy          {RIGHT.mean():.4f}" in str(result)


def test_top_5_needs_more_than_five_classes():
    assert list(metrix.score(lambda x: x[:, :5], [(X, Y % 5)]).metrics) == ["accuracy"]
    assert metrix.score(lambda x: x.argmax(1), cut(20)).metrics == {"accuracy": RIGHT.mean()}


@given(st.integers(1, 50), st.integers(1, 60), st.integers(0, 9))
def test_max_examples_counts_unmasked_rows_and_draws_no_more(size, most, seed):
    mask, drawn = np.random.default_rng(seed).random(50) < 0.7, []
    spoiled = np.where(mask[:, None], X, np.nan)

    def batches():
        for at in range(0, 50, size):
            drawn.append(at)
            yield Batch(spoiled[at : at + size], Y[at : at + size], mask=mask[at : at + size])

    result, rows = metrix.score(same, batches(), "acc", max_examples=most), np.flatnonzero(mask)
    assert result.num_examples == len(rows[:most])
    assert result.metrics["accuracy"] == pytest.approx(RIGHT[rows[:most]].mean())
    assert most > len(rows) or drawn[-1] <= rows[most - 1]


def test_weights_and_masks_of_tokens():
    weight = RNG.random(50)
    weighted = metrix.score(same, [Batch(X, Y, weight=weight)], "acc")
    assert weighted.metrics["accuracy"] == pytest.approx(np.average(RIGHT, weights=weight))
    mask = np.arange(5) < np.arange(10)[:, None]
    tokens = metrix.score(same, [Batch(X.reshape(10, 5, 8), Y.reshape(10, 5), mask=mask)], "acc")
    assert (tokens.metrics["accuracy"], tokens.num_examples) == (RIGHT[mask.ravel()].mean(), 9)
    sentences = metrix.score(same, [Batch(X[:10], Y[:10], mask=mask)], "acc")
    assert sentences.metrics["accuracy"] == RIGHT[1:10].mean()


def test_a_metric_that_is_passed_is_neither_read_nor_changed():
    metric = metrix.Accuracy()
    metric.update([0], [1])
    assert metrix.score(same, cut(50), metric).metrics == {"accuracy": RIGHT.mean()}
    assert (metric.get()[1], metric.num_inst) == (0, 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x, -x),
        lambda x: [x, -x],
        lambda x: {"hidden": -x, "logits": x},
        lambda x: {"scores": x, "aux": -x},
        lambda x: collections.namedtuple("Output", "loss logits")(-x, x),
        lambda x: x.tolist(),
    ],
)
def test_logits_or_else_the_first_output_is_scored(wrap):
    assert metrix.score(wrap, cut(20)).metrics["accuracy"] == RIGHT.mean()


def test_metrics_pick_outputs_and_labels_by_name():
    worst = metrix.Accuracy(name="worst", output_names=["negated"], label_names=["least"])
    metrics = [metrix.Accuracy(label_names=["best"]), worst]
    batches = [(X, {"best": Y, "least": X.argmin(1)})]
    result = metrix.score(lambda x: {"logits": x, "negated": -x}, batches, metrics)
    assert result.metrics == {"accuracy": RIGHT.mean(), "worst": 1}
    with pytest.raises(ValueError, match=r"asks for \['negated'\], but there are only \['x'\]"):
        metrix.score(lambda x: {"x": x}, batches, metrics)


def test_a_named_value_is_never_taken_from_the_scores():
    metrics = ["acc", metrix.Loss(output_names=["loss"])]
    with pytest.raises(ValueError, match="output_names"):
        metrix.score(same, cut(50), metrics)

    def model(x):
        return {"logits": x, "loss": np.full(len(x), 3.0)}

    assert metrix.score(model, cut(50), metrics).metrics["loss"] == 3
    assert metrix.compare(model, model, cut(50), ["acc", "loss"]).metrics["loss"].candidate == 3


def test_without_labels():
    assert metrix.score(same, [X, X[:3]]).num_examples == 53
    result = metrix.score(lambda x: x["a"] - x["b"], [{"a": X, "b": 1}], "loss")
    assert result.metrics["loss"] == pytest.approx(X.mean() - 1)


def test_a_torch_model_on_a_torch_loader():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader, model = torch.utils.data.DataLoader(data, batch_size=16), torch.nn.PReLU()
    assert metrix.score(model, loader, max_examples=40).metrics["accuracy"] == RIGHT[:40].mean()
    assert metrix.compare(model, model, loader).metrics["accuracy"].candidate == RIGHT.mean()


@pytest.mark.parametrize("sizes", [[10, 10, 10, 5], [10]])
def test_throughput_leaves_out_compilation_and_loading(monkeypatch, sizes):
    clock, compiled = types.SimpleNamespace(now=0.0), set()
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def model(x):
        clock.now += len(x) / 200 + (0 if x.shape in compiled else 30)
        compiled.add(x.shape)
        return x

    def loader():
        for size in sizes:
            clock.now += 7
            yield X[:size], Y[:size]

    assert metrix.score(model, loader()).examples_per_second == pytest.approx(200)


needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


@needs_devices
@pytest.mark.parametrize("devices", [8, slice(2, 5)])
def test_devices_share_each_batch_and_padding_does_not_count(devices):
    chosen = jax.devices()[devices] if isinstance(devices, slice) else jax.devices()
    shares = []

    def model(x):
        shares.append({shard.device: len(shard.data) for shard in x.addressable_shards})
        return x

    batches = [(X[:47], jnp.asarray(Y[:47])), Batch(X[47:], Y[47:], mask=[1, 0, 1])]
    result = metrix.score(model, batches, "acc", devices=8 if devices == 8 else chosen)
    assert result.metrics["accuracy"] == np.delete(RIGHT, 48).mean()
    assert result.num_examples == 49
    assert shares[0] == dict.fromkeys(chosen, -(-47 // len(chosen)))


@needs_devices
def test_a_quantized_model_runs_on_several_devices():
    weight = jax.device_put(jnp.eye(8), jax.devices()[1])
    int8 = quant.quantize_model(lambda x: x @ weight + weight[0])
    alone = metrix.score(int8, cut(25), "acc")
    assert metrix.score(int8, cut(25), "acc", devices=4).metrics == alone.metrics


def test_an_onnx_file_is_scored_but_not_spread(tmp_path):
    linear_net(tmp_path / "net.onnx", np.eye(8))
    assert metrix.score(tmp_path / "net.onnx", cut(20)).metrics["accuracy"] == RIGHT.mean()
    with pytest.raises(ValueError, match="devices= is for JAX models"):
        metrix.score(tmp_path / "net.onnx", cut(20), devices=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "no examples"),
        ({"batches": [Batch(X, Y, mask=np.zeros(50))]}, "wholly masked"),
        ({"batches": X}, "for a single batch"),
        ({"batches": [(X, Y, Y)]}, "not a tuple of 3"),
        ({"batches": [Batch(X, Y, mask=[1, 0])]}, r"its mask has shape \(2,\)"),
        ({"batches": [X, (X, Y)]}, "label all or none"),
        ({"batches": [(X, Y), X]}, "labels are needed"),
        ({"batches": [(X, X)]}, "Pass metrics="),
        ({"batches": [(X, Y + 1)]}, "on_invalid"),
        ({"batches": itertools.repeat((X, Y)), "max_examples": 0}, "positive integer"),
        ({"model": 3}, "a model is a callable"),
        ({"model": lambda x: None}, "must return its outputs"),
        ({"devices": 9}, "from 1 to 8"),
        ({"devices": []}, "distinct devices"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrix.score(**{"model": same, "batches": cut(50)} | arguments)
