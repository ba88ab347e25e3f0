"""What `quantize_model` chooses when it is given no options, and how such a mix is kept."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metrix
from metrix import quant
from metrix.quant._backends import as_quantizable
from metrix.quant._search import defaults

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal((64, 64), "f4") for name in ("plain", "channel", "token")}
GAINS = np.float32([100] + [1] * 63)
WEIGHTS["channel"] /= GAINS[:, None]
X = RNG.standard_normal((256, 64), "f4")
TOKENS = np.float32([1000] + [1] * 255)[:, None]


@as_quantizable
def model(x):
    """One layer's input has a huge channel, and another's a huge row."""
    huge_row = (x * TOKENS) @ WEIGHTS["token"] / TOKENS
    return x @ WEIGHTS["plain"] + (x * GAINS) @ WEIGHTS["channel"] + huge_row


def error(quantized):
    return np.linalg.norm(quantized(X) - model(X)) / np.linalg.norm(model(X))


def forms(quantized):
    return {it.name: (it.activations, it.smooth is not None) for it in quantized.plan.layers}


@pytest.fixture(scope="module")
def stats():
    return quant.collect_statistics(model, [X])


def test_without_statistics_only_weights_and_tables_are_quantized():
    table = jnp.asarray(RNG.standard_normal((50, 64), "f4"))
    int8 = quant.quantize_model(lambda ids: table[ids] @ WEIGHTS["plain"])
    int8(np.arange(50))
    assert [(it.precision, it.activations) for it in int8.plan.layers] == [("int8", None)] * 2
    assert "Without statistics, only the weights" in str(int8)


@pytest.mark.parametrize("from_file", [False, True])
def test_each_layer_gets_the_form_that_suits_it(stats, from_file, tmp_path):
    stats.save(tmp_path / "stats")
    int8 = quant.quantize_model(model, tmp_path / "stats" if from_file else stats)
    wanted = {"plain": ("int8", False), "channel": ("int8", True), "token": (None, False)}
    assert forms(int8) == wanted
    assert error(int8) < 0.02
    assert re.search(r"token .* \(-?\d+ dB with an int8 input\)", str(int8))
    assert "2 of 3 products have int8 inputs" in str(int8)


def test_named_options_hold_for_every_layer(stats):
    forced = quant.quantize_model(model, stats, activations="int8", check=False)
    assert set(forms(forced).values()) == {("int8", False)}
    assert error(forced) > 0.3
    assert forms(quant.quantize_model(model, stats, smooth=None))["channel"] == (None, False)


def test_a_choice_that_fails_the_check_is_taken_back(stats, monkeypatch):
    monkeypatch.setattr(defaults, "_FLOORS_DB", (-100, 32))
    assert error(quant.quantize_model(model, stats, check=False)) > 0.3
    checked = quant.quantize_model(model, stats)
    assert error(checked) < 0.02
    assert "failed the check" in str(checked)


def convolution_behind_an_offset(offset, channels):
    """The layer's inputs share a large part, which magnifies its weights' rounding errors."""
    random = np.random.default_rng(0)
    kernel = random.standard_normal((8, channels, 1, 1), "f4")
    kernel -= kernel.mean(axis=1, keepdims=True)
    x = random.standard_normal((32, channels, 4, 4), "f4")
    x += offset * random.random((32, 1, 1, 1), "f4")

    def network(x):
        return jax.lax.conv(x, kernel, (1, 1), "VALID").mean(axis=(2, 3))

    return as_quantizable(network), x


@pytest.mark.parametrize("channels", [64, 96])
def test_statistics_from_a_file_keep_a_convolution_as_good_and_as_fast(channels, tmp_path):
    network, x = convolution_behind_an_offset(40, channels)
    stats = quant.collect_statistics(network, [x])
    stats.save(tmp_path / "stats")
    int8 = quant.quantize_model(network, tmp_path / "stats", check=False)
    nearest = quant.quantize_model(network, stats, rounding="nearest", check=False)
    assert np.var(int8(x) - network(x)) < np.var(network(x)) / 20 < np.var(nearest(x) - network(x))
    assert [it.activations for it in int8.plan.layers] == ["int8"]
    np.testing.assert_array_equal(quant.quantize_model(network, stats)(x), int8(x))
    int8.plan.save(tmp_path / "plan")
    np.testing.assert_array_equal(quant.quantize_model(network, plan=tmp_path / "plan")(x), int8(x))


def test_a_convolutional_network_gives_up_speed_before_it_is_left_ruined():
    network, x = convolution_behind_an_offset(300, 64)
    int8 = quant.quantize_model(network, quant.collect_statistics(network, [x]))
    assert [it.activations for it in int8.plan.layers] == [None]
    assert np.var(int8(x) - network(x)) < np.var(network(x)) / 10


def test_a_mix_survives_its_plan_and_its_weights_file(stats, tmp_path):
    int8 = quant.quantize_model(model, stats)
    int8.plan.save(tmp_path / "plan")
    int8.save_weights(tmp_path / "weights")
    replayed = quant.quantize_model(model, plan=tmp_path / "plan")
    for each in (replayed, quant.load_weights(model, tmp_path / "weights")):
        assert each.plan.layers == int8.plan.layers
        assert str(each.plan) == str(int8.plan)
        np.testing.assert_array_equal(each(X), int8(X))
    with pytest.raises(ValueError, match="a scheme for each layer, so leave out activations"):
        quant.quantize_model(model, plan=int8.plan, activations="int8")


def test_the_page_lists_the_worst_layer_first(stats):
    forced = quant.quantize_model(model, stats, activations="int8", check=False)
    page = metrix.compare(model, forced, [X]).to_html()
    assert re.findall(r"<td>(\w+)</td><td>int8</td>", page) == ["token", "channel", "plain"]
