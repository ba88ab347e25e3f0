"""One object for all that a training step measures."""

import copy
import json
import math

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax

import metrix
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


def make():
    return metrix.Collection(
        loss=metrix.Mean(),
        grad_norm=metrix.Max(),
        accuracy=metrix.Accuracy(),
        depth=metrix.MAE().on(labels="depth", preds="depth_pred", mask="has_depth"),
        nll=metrix.Mean().on(values="token_loss"),
        perplexity=metrix.derived(lambda nll: math.exp(nll), higher_is_better=False),
    )


@pytest.fixture
def steps(rng):
    """Four steps' inputs, stacked."""
    labels, logits = rng.integers(300, size=(4, 8, 5), dtype="i4"), rng.normal(size=(4, 8, 5, 300))
    logits[..., 0], labels[:, :, 0] = 2, 0
    floats = {
        "preds": logits,
        "loss": rng.random(4),
        "grad_norm": rng.random(4),
        "depth": rng.random((4, 8)),
        "depth_pred": rng.random((4, 8)),
        "token_loss": -np.take_along_axis(log_softmax(logits, -1), labels[..., None], -1)[..., 0],
    }
    masks = {"mask": rng.random((4, 8, 5)) < 0.8, "has_depth": rng.random((4, 8)) < 0.5}
    return {"labels": labels, **masks, **{key: x.astype("f4") for key, x in floats.items()}}


def reference(steps):
    x = {key: each.astype("f8") if each.dtype == "f4" else each for key, each in steps.items()}
    nll = x["token_loss"][x["mask"]].mean()
    return {
        "loss": x["loss"].mean(),
        "grad_norm": x["grad_norm"].max(),
        "accuracy": (x["preds"].argmax(-1) == x["labels"])[x["mask"]].mean(),
        "depth": abs(x["depth"] - x["depth_pred"])[x["has_depth"]].mean(),
        "nll": nll,
        "perplexity": np.exp(nll),
    }


def at(steps, index):
    return {key: x[index] for key, x in steps.items()}


@pytest.mark.parametrize("place", [lambda x: x, jax.device_put], ids=["host", "device"])
def test_windows_and_the_epoch(steps, place):
    metrics = make()
    for index in range(4):
        metrics.update(**place(at(steps, index)))
        if index == 0:
            metrics.reset_local()
    assert list(metrics.result()) == list(reference(steps))
    assert_close(metrics.result(), reference(steps))
    assert_close(metrics.result(local=True), reference(at(steps, slice(1, 4))))
    assert metrics["perplexity"].get_global()[1] == metrics.result()["perplexity"]


@pytest.mark.usefixtures("xla_route")
def test_one_program_serves_all_members(compilations):
    metrics = metrix.Collection(size=metrix.Max(), error=metrix.MAE().on(labels="size"))
    metrics.update(**jax.device_put(dict.fromkeys(["size", "preds"], np.ones(9001, "f4"))))
    assert (metrics.result(), len(compilations)) == ({"size": 1, "error": 0}, 1)


def test_scan_inside_shard_map_needs_no_cast(steps):
    metrics, mesh = make(), Mesh(np.array(jax.devices("cpu")[:2]), "rows")

    def evaluate(steps):
        state, _ = jax.lax.scan(
            lambda s, x: (metrics.accumulate(s, **x), None), metrics.init(), steps
        )
        return metrics.all_reduce(state, "rows")

    state = jax.jit(jax.shard_map(evaluate, mesh=mesh, in_specs=P("rows"), out_specs=P()))(steps)
    assert_close(metrics.compute(state), reference(steps))
    metrics.merge_state(state)
    assert_close(metrics.result(), reference(steps))


def test_a_lone_metric_needs_no_cast_either():
    metric, mesh = metrix.Std(), Mesh(np.array(jax.devices("cpu")[:2]), "rows")

    @jax.shard_map(mesh=mesh, in_specs=P(None, "rows"), out_specs=P())
    def evaluate(x):
        state, _ = jax.lax.scan(
            lambda s, x: (metric.accumulate(s, None, x), None), metric.init(), x
        )
        return metric.all_reduce(state, "rows")

    values = np.arange(12, dtype="f4").reshape(3, 4)
    assert_close(metric.compute(jax.jit(evaluate)(values)), {"std": values.std()})


def test_vmap(steps):
    metrics = make()
    states = jax.jit(jax.vmap(lambda x: metrics.accumulate(metrics.init(), **x)))(steps)
    last = jax.tree.map(lambda x: x[3], jax.device_get(states))
    assert_close(metrics.compute(last), reference(at(steps, 3)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"los": 1.0}, TypeError, "no member reads los="),
        ({"group": [0] * 8}, TypeError, "no member reads group="),
        ({"depth_pred": None}, TypeError, "depth reads depth_pred=, which was not given"),
        ({"depth": np.ones(3)}, ValueError, r"depth, which reads depth=, depth_pred=.*\(3,\)"),
        ({"loss": np.ones(3)}, ValueError, r"loss, which reads loss=, mask=.*\.on\(mask=None\)"),
        ({"grad_norm": "high"}, TypeError, "grad_norm must hold real numbers"),
    ],
)
def test_bad_input_names_the_member_and_the_key(steps, change, error, message):
    metrics = make()
    with pytest.raises(error, match=message):
        metrics.update(**at(steps, 0) | change)
    assert np.isnan(list(metrics.result().values())).all()


def test_a_scalar_takes_only_what_on_names():
    metrics = metrix.Collection(
        {"per token": metrix.Mean().on(values="loss", weight="tokens")}, loss="mean", mae="mae"
    )
    metrics.update([0, 0], [1, 3], weight=[3, 1], loss=1.0, tokens=1)
    metrics.update([0, 0], [1, 3], weight=[3, 1], loss=4.0, tokens=2)
    assert metrics.result(prefix="val/") == {"val/per token": 3, "val/loss": 2.5, "val/mae": 1.5}


def test_members_in_plain_python_and_groups():
    metrics = metrix.Collection(
        total=metrix.np(lambda _, x: x.sum()).on(preds="x"), mae=metrix.PerGroup("mae", 2)
    )
    metrics.update([0, 0, 0], [1, 3, 9], group=[0, 1, 1], mask=[1, 1, 0], x=[1, 2, 4])
    assert metrics.result() == {
        "total": 3,
        "mae_by_group/0": 1,
        "mae_by_group/1": 3,
        "mae_worst_group": 3,
        "mae_all_groups": 2,
    }


def test_what_cannot_be_a_member():
    mean = metrix.Mean()
    with pytest.raises(ValueError, match=r"b is the metric that is already named a.*clone"):
        metrix.Collection(a=mean, b=mean)
    with pytest.raises(TypeError, match="heads is a composite"):
        metrix.Collection(heads=["acc", "f1"])
    with pytest.raises(ValueError, match=r"derived from nl, but .* \['nll'\]"):
        metrix.Collection(nll="mean", perplexity=metrix.derived(lambda nl: nl))
    with pytest.raises(TypeError, match="names of inputs"):
        mean.on(mask=np.ones(2))


def test_a_diverged_loss_gives_an_infinite_perplexity():
    metrics = metrix.Collection(nll="mean", perplexity=metrix.derived(lambda nll: math.exp(nll)))
    metrics.update(nll=1e4)
    assert metrics.result()["perplexity"] == math.inf


def test_checkpoints_copies_and_sync(steps, tmp_path):
    metrics, fresh = make(), make()
    metrics.update(**at(steps, 0))
    metrix.save(metrics, tmp_path / "m")
    fresh.load_state_dict(metrics.state_dict())
    loaded = metrix.load(tmp_path / "m", like=make())
    for each in (fresh, loaded, copy.deepcopy(metrics), metrix.sync(metrics)):
        each.update(**at(steps, 1))
        assert_close(each.result(), reference(at(steps, slice(2))))


def test_members_of_one_kind_are_never_swapped():
    saved, other = metrix.Collection(a="mean", b="mean"), metrix.Collection(b="mean", a="mean")
    with pytest.raises(metrix.CheckpointError, match=r"holds a=Mean\(\), b=Mean\(\), not b="):
        other.load_state_dict(saved.state_dict())
    with pytest.raises(TypeError, match=r"expected a state of b=Mean\(\), a="):
        other.compute(saved.init())


def test_a_diverged_collection_does_not_look_empty():
    metrics = metrix.Collection(loss="mean")
    metrics.update(loss=np.nan)
    assert repr(metrics) == "<Collection: loss=nan>"


def test_a_collection_without_functions_rebuilds_itself(tmp_path):
    metrics = metrix.Collection(loss="mean", depth=metrix.MAE().on(labels="y", mask="has"))
    metrics.update(preds=[1, 9], y=[0, 0], has=[1, 0], loss=2)
    metrix.save(metrics, tmp_path / "m")
    for each in (metrix.load(tmp_path / "m"), metrix.create(json.dumps(metrics.get_config()))):
        each.update(preds=[9, 1], y=[0, 0], has=[0, 1], loss=2)
        assert each.result() == {"loss": 2, "depth": 1}


def test_score_and_compare(steps):
    def model(inputs, noise=0.0):
        outputs = {key: inputs[key] for key in ("loss", "grad_norm", "depth_pred", "token_loss")}
        return outputs | {"logits": inputs["preds"], "token_loss": inputs["token_loss"] + noise}

    batches = [
        metrix.Batch(x, {key: x[key] for key in ("labels", "depth", "has_depth")}, mask=x["mask"])
        for x in (at(steps, index) for index in range(4))
    ]
    assert_close(metrix.score(model, batches, make()).metrics, reference(steps))
    per_token = metrix.Collection(
        nll=metrix.Mean().on(values="token_loss"),
        perplexity=metrix.derived(lambda nll: math.exp(nll), higher_is_better=False),
    )
    report = metrix.compare(model, lambda x: model(x, 0.5), batches, per_token)
    difference, before = report.metrics["perplexity"], reference(steps)["perplexity"]
    assert_close(difference.delta, before * np.expm1(0.5), 1e-5)
    assert 0 < difference.interval[0] < difference.delta < difference.interval[1]


@pytest.mark.usefixtures("xla_route")
def test_changing_lengths_are_pointed_out_once(monkeypatch):
    monkeypatch.setattr("metrix._engine.dispatcher._MANY_SHAPES", 3)
    metric = metrix.Max()
    with pytest.warns(RuntimeWarning, match="3 different shapes.*pad_batch") as caught:  # noqa: PT031
        for length in range(5):
            metric.update(None, jax.device_put(np.ones(9000 + length, "f4")))
    assert (len(caught), metric.num_inst) == (1, 45_010)


def test_an_added_member_is_like_any_other():
    metrics = metrix.Collection(accuracy="acc")
    metrics.add("max")
    with pytest.raises(TypeError, match="max reads max=, which was not given"):
        metrics.update([0], [0])
    with pytest.raises(TypeError, match="is a composite"):
        metrics.add(["mae", "mse"])
    metrics.update([0], [0], max=3)
    assert metrics.result() == {"accuracy": 1, "max": 3}


def test_a_derived_member_that_fails_is_named():
    metrics = metrix.Collection(n="sum", bits=metrix.derived(lambda n: math.log2(n)))
    with pytest.raises(ValueError, match=r"bits must give a number.*n=0"):
        metrics.result()
    with pytest.raises(TypeError, match="put it in a Collection"):
        metrics["bits"].clone().get()
    with pytest.raises(ValueError, match="bits is derived from m, but"):
        metrix.Collection(n="sum", bits=metrix.derived(lambda m=1: m))


def test_a_refused_collection_leaves_its_members_as_they_were():
    mean = metrix.Mean()
    with pytest.raises(ValueError, match="derived from typo"):
        metrix.Collection(a=mean, twice=metrix.derived(lambda typo: 2 * typo))
    assert mean.name == "mean"
    assert metrix.Collection(b=mean)["b"] is mean


def test_named_values_reach_a_derived_member_as_a_dict():
    class Summary(metrix.Std):
        def finalize(self, state):
            return {"mean": state.mean, "var": state.variance}

    metrics = metrix.Collection(x=Summary(), fano=metrix.derived(lambda x: x["var"] / x["mean"]))
    metrics.update(x=[0, 8])
    assert metrics.result() == {"x/mean": 4, "x/var": 16, "fano": 4}
