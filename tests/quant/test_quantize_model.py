import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import metrix
from metrix import quant
from metrix.quant._kernels import integer_dot

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 3, 10)).astype(np.float32)
SHAPES = {"stem": (16, 3, 3), "block.up": (128, 64), "block.down": (64, 7)}
PARAMS = {name: RNG.normal(0, 0.2, shape).astype(np.float32) for name, shape in SHAPES.items()}


def network(params, x):
    x = jax.lax.conv(x, params["stem"], (1,), "VALID").reshape(len(x), 128)
    return jax.nn.relu(x @ params["block.up"]) @ params["block.down"]


MODEL = functools.partial(network, PARAMS)


@pytest.fixture(scope="module")
def stats():
    return quant.collect_statistics(MODEL, [X])


@pytest.fixture(scope="module", params=["calibrated", "dynamic"])
def int8(request, stats):
    model = quant.quantize_model(
        MODEL, stats if request.param == "calibrated" else None, activations="int8"
    )
    model(X)
    return model


def test_it_is_close_at_any_batch_size_and_inside_jit(int8):
    assert int8.precisions == dict.fromkeys(SHAPES, "int8")
    assert 0 < np.linalg.norm(int8(X) - MODEL(X)) < 0.03 * np.linalg.norm(MODEL(X))
    assert_allclose(jax.jit(int8)(X[:1]), int8(X)[:1], atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_example_and_no_other(int8, bad):
    x = X.copy()
    x[2, 1, 4] = bad
    assert np.isnan(int8(x)[2]).all()
    assert_array_equal(np.delete(int8(x), 2, 0), np.delete(int8(X), 2, 0))


def test_a_saved_plan_replays_exactly(int8, tmp_path):
    int8.plan.save(tmp_path / "plan.json")
    again = quant.quantize_model(MODEL, plan=tmp_path / "plan.json")
    assert again.plan == int8.plan
    assert_array_equal(again(X), int8(X))


def test_it_shows_only_what_is_promised(int8):
    shown = {name for name in dir(int8) if not name.startswith("_")}
    assert shown == {"float_layers", "plan", "precisions", "save", "save_weights", "weight_bytes"}


def test_weights_are_held_as_int8(int8):
    report = metrix.compare(MODEL, int8, [X])
    values, channels = sum(weight.size for weight in PARAMS.values()), 16 + 64 + 7
    assert report.weight_bytes.baseline == 4 * values
    assert 0 <= report.weight_bytes.candidate - values - 8 * channels <= 3 * 8


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(int8, platform):
    text = jax.export.export(jax.jit(int8), platforms=[platform])(X).mlir_module()
    assert "tensor<128x64xi8>) -> tensor<8x64xi32>" in text


@pytest.mark.parametrize("groups", [1, 2])
def test_both_forms_of_the_integer_product_are_exact(groups):
    rows = RNG.choice(np.int8([-128, -1, 127]), (groups, 5, 300))
    matrices = RNG.choice(np.int8([-127, 127]), (groups, 300, 4))
    for form in (integer_dot.signed, integer_dot.unsigned):
        totals = jax.jit(form)(rows, matrices, matrices.sum(1, dtype=np.int32))
        assert_array_equal(totals, np.int64(rows) @ np.int64(matrices))


@pytest.mark.parametrize(
    ("ignore", "in_float"),
    [
        ("block.up", ["block.up"]),
        ("block.*", ["block.up", "block.down"]),
        (["conv", "*down"], ["stem", "block.down"]),
    ],
)
def test_ignore_takes_names_globs_and_types(stats, ignore, in_float):
    int8 = quant.quantize_model(MODEL, stats, ignore=ignore)
    assert list(int8.float_layers) == in_float
    assert str(int8).count("ignored by") == len(in_float)


def test_the_first_output_stays_first():
    int8 = quant.quantize_model(lambda x: {"scores": MODEL(x), "aux": jnp.sum(x)})
    assert list(int8(X)) == ["scores", "aux"]


def test_what_was_made_for_another_model_is_refused(stats):
    retrained = functools.partial(network, PARAMS | {"stem": 1.01 * PARAMS["stem"]})
    with pytest.raises(ValueError, match=r"statistics are of another model.*weights in 'stem'"):
        quant.quantize_model(retrained, stats)
    with pytest.raises(ValueError, match="plan is of another model"):
        quant.quantize_model(retrained, plan=quant.quantize_model(MODEL, stats).plan)
    with pytest.raises(ValueError, match="fails on inputs like"):
        quant.quantize_model(lambda x: x @ PARAMS["block.up"], stats)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: quant.quantize_model(MODEL, s, ignore="blok.up"), "did you mean 'block.up'"),
        (lambda s: quant.quantize_model(MODEL, ignore="blok.up")(X), "did you mean 'block.up'"),
        (lambda s: quant.quantize_model(MODEL, s, ignore="*"), "no layer is left"),
        (lambda s: quant.quantize_model(MODEL, s, ignore=[3]), "as strings"),
        (lambda s: quant.quantize_model(MODEL, s, method="kl"), "method must be"),
        (lambda s: quant.quantize_model(MODEL, method="mse"), "no stats to choose from"),
        (
            lambda s: quant.quantize_model(
                MODEL, s, method="mse", plan=quant.quantize_model(MODEL, s).plan
            ),
            "already has its ranges",
        ),
        (lambda s: quant.quantize_model(MODEL, [X]), "must be a Statistics"),
        (lambda s: quant.quantize_model(jnp.tanh)(X), "no layer to quantize"),
        (lambda s: quant.quantize_model(MODEL).precisions, "call it on one batch"),
        (lambda s: quant.quantize_model(quant.quantize_model(MODEL, s)), "already quantized"),
        (lambda s: quant.quantize_model(MODEL, s).save("model"), "save its plan"),
    ],
)
def test_bad_arguments(stats, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(stats)


@pytest.mark.parametrize(
    ("weight", "bias", "top"), [([[0.01, 0]], [0, 0.4], 255), ([[1e-5, 0.01]] * 32, [3, 1], 1)]
)
def test_pruned_and_tiny_channels_keep_their_bias(weight, bias, top):
    weight, bias = np.float32(weight), np.float32(bias)
    x = np.float32([[0], [top]]).repeat(len(weight), axis=1)
    int8 = quant.quantize_model(lambda x: x @ weight + bias)
    assert_allclose(int8(x), x @ weight + bias, rtol=1e-6)


@pytest.mark.parametrize("ignore", [[], ["table"]])
@pytest.mark.parametrize(
    ("head", "shrinks"),
    [
        (lambda x, table: x @ table.T, True),
        (lambda x, table: jnp.einsum("bd,vd->bv", x, table), True),
        (lambda x, table: x @ (2 * table[:900]).T, False),
    ],
)
def test_a_tied_weight_is_held_once(head, shrinks, ignore):
    table, mix = (jnp.asarray(RNG.normal(size=(n, 64)), jnp.float32) for n in (1000, 64))
    ids = np.arange(8)
    int8 = quant.quantize_model(
        lambda i: head(table[i] @ mix, table), activations="int8", ignore=ignore
    )
    expected = head(table[ids] @ mix, table)
    assert np.linalg.norm(int8(ids) - expected) < 0.02 * np.linalg.norm(expected)
    assert int8.precisions == {"mix": "int8", "table": "float32" if ignore else "int8"}
    assert int8.weight_bytes() <= 272_384 / (3.5 if shrinks and not ignore else 1)


def test_a_weight_that_a_float_and_an_int8_layer_share_is_held_once():
    weight, x = jnp.asarray(PARAMS["block.up"]), np.ones((2, 128), np.float32)
    int8 = quant.quantize_model(lambda x: x @ weight @ weight.T, ignore="weight")
    assert int8.weight_bytes(x) == weight.nbytes
    assert_allclose(int8(x), x @ weight @ weight.T, atol=0.3)


@pytest.mark.parametrize(
    "rounded", [lambda w: w.astype(jnp.bfloat16), np.float16, lambda w: w * (1 + 1e-4)]
)
def test_a_plan_replays_on_weights_that_differ_in_rounding(stats, rounded):
    plan = quant.quantize_model(MODEL, stats).plan
    params = {name: np.float32(rounded(weight)) for name, weight in PARAMS.items()}
    assert quant.quantize_model(functools.partial(network, params), plan=plan).plan == plan


def test_the_layers_that_ruin_a_model_are_named():
    weights = {name: np.eye(4, dtype=np.float32) for name in ("a", "fragile", "b", "brittle")}
    x, offset = X.reshape(-1, 4), np.float32([5000, 0, 0, 0])

    def model(x):
        x = (x @ weights["a"] + offset) @ weights["fragile"] - offset
        return (x @ weights["b"] + offset) @ weights["brittle"] - offset

    stats = quant.collect_statistics(model, [x])
    with pytest.warns(
        RuntimeWarning, match=r"int8 ruins ('fragile', 'brittle'|'brittle', 'fragile')\. .* ignore="
    ):
        quant.quantize_model(model, stats, activations="int8")
    mended = quant.quantize_model(model, stats, activations="int8", ignore=["fragile", "brittle"])
    snr_db = 10 * np.log10(x.var() / np.mean((mended(x) - model(x)) ** 2))
    assert f"On 60 calibration examples, the outputs' signal-to-noise ratio is {snr_db:.1f}" in str(
        mended
    )


def test_statistics_from_a_file_hold_no_examples_to_check_on(stats, tmp_path):
    stats.save(tmp_path / "stats.json")
    assert "Not checked" in str(quant.quantize_model(MODEL, tmp_path / "stats.json"))


def test_a_model_can_be_quantized_inside_jit(stats):
    inside = jax.jit(lambda x: quant.quantize_model(MODEL, stats)(x))(X)
    assert_allclose(inside, quant.quantize_model(MODEL, stats)(X), atol=1e-5)


def test_the_check_finds_the_floats_among_any_outputs():
    weight, x = np.eye(4, dtype=np.float32), X.reshape(-1, 4)

    def model(x):
        y = (x + 5000) @ weight - 5000
        return None, y.argmax(axis=1), [y]

    with pytest.warns(RuntimeWarning, match="int8 ruins 'weight'"):
        quant.quantize_model(model, quant.collect_statistics(model, [x]), activations="int8")
