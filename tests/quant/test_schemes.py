"""Models in each format, against plain float64 NumPy, and the options that choose the formats."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import metrix
from metrix import quant
from metrix._models import as_model
from metrix.quant._kernels.formats import FORMATS
from metrix.quant._kernels.gptq import gptq

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 40)).astype(np.float32)
W = RNG.normal(size=(40, 7)).astype(np.float32)
TABLE, MIX = (jnp.asarray(RNG.normal(size=(n, 64)), jnp.float32) for n in (200, 64))
IDS = np.arange(0, 200, 5)
FP8 = {"weights": "float8_e4m3fn", "activations": "float8_e4m3fn"}


def linear(x):
    return x @ W


def error(got, expected):
    return np.linalg.norm(np.float64(got) - expected) / np.linalg.norm(np.float64(expected))


def rounded(w, name, block_size=None):
    """Each column of `w` in blocks, rounded as the documentation says."""
    blocks = []
    for block in np.split(np.float64(w), range(block_size or len(w), len(w), block_size or 1)):
        low, high = np.minimum(block.min(0), 0), np.maximum(block.max(0), 0)
        if name.startswith("float8"):
            scale = np.maximum(-low, high) / float(jnp.finfo(name).max)
            blocks.append(np.float64((block / scale).astype(name)) * scale)
        elif name.startswith("uint"):
            top = jnp.iinfo(name).max
            zero = np.rint(-low / (scale := (high - low) / top))
            blocks.append((np.clip(np.rint(block / scale) + zero, 0, top) - zero) * scale)
        else:
            peak, top = np.where(high > -low, high, low), jnp.iinfo(name).max
            scale = peak / -8 if name == "int4" else abs(peak) / 127
            blocks.append(np.minimum(np.rint(block / scale), top) * scale)
    return np.concatenate(blocks)


@pytest.mark.parametrize("block_size", [None, 16])
@pytest.mark.parametrize("name", [name for name, it in FORMATS.items() if it.bits <= 8])
def test_weight_only_in_each_format(name, block_size):
    model = quant.quantize_model(
        linear, weights=name, activations=None, block_size=block_size, check=False
    )
    assert_allclose(model(X), X @ rounded(W, name, block_size), atol=2e-5)
    assert model.precisions == {"W": name}
    scales, bits = 7 * (3 if block_size else 1), FORMATS[name].bits
    zero_points = -(-scales * bits // 8) * name.startswith("u")
    assert model.weight_bytes() == W.size * bits // 8 + 4 * scales + zero_points


@pytest.mark.parametrize(
    ("weights", "activations", "block_size", "multiplied"),
    [
        ("int8", "int8", None, "i8"),
        ("int4", "int8", None, "i8"),
        ("uint4", "int8", 16, "f32"),
        ("float8_e4m3fn", "float8_e4m3fn", None, "f8E4M3FN"),
        ("float8_e4m3fn", "float8_e5m2", None, "f8E4M3FN"),
        ("int8", "float8_e4m3fn", None, "f32"),
    ],
)
def test_symmetric_activations(weights, activations, block_size, multiplied):
    options = {"weights": weights, "activations": activations, "block_size": block_size}
    model = quant.quantize_model(linear, symmetric=True, check=False, **options)
    expected = rounded(X.T, activations).T @ rounded(W, weights, block_size)
    assert_allclose(model(X), expected, atol=1e-4)
    assert f"tensor<40x7x{multiplied}>) -> tensor<64x7x" in jax.jit(model).lower(X).as_text()
    assert np.isnan(model(np.where(X[0, 0] == X, np.inf, X))[0]).all()


def test_calibrated_float8_saturates_at_its_range():
    stats = quant.collect_statistics(linear, [X])
    model, peak = quant.quantize_model(linear, stats, method="minmax", **FP8), abs(X).max()
    codes = np.clip(2 * X / (peak / 448), -448, 448).astype("float8_e4m3fn")
    expected = np.float64(codes) * (peak / 448) @ rounded(W, "float8_e4m3fn")
    assert_allclose(model(2 * X), expected, atol=1e-4)


KERNEL = RNG.normal(size=(3, 2, 6, 2)).astype(np.float32)
DEPTHWISE = RNG.normal(size=(32, 1, 5)).astype(np.float32)
EXPERTS = RNG.normal(size=(5, 2, 3, 4)).astype(np.float32)
LAYOUTS = {
    "grouped": lambda x: lax.conv_general_dilated(
        x, KERNEL, (1, 2), "SAME", None, None, ("NCHW", "HIOW", "NHWC"), 2
    ),
    "depthwise": lambda x: lax.conv_general_dilated(
        x[..., 0], DEPTHWISE, (1,), "SAME", feature_group_count=4
    ),
    "batched": lambda x: jnp.einsum("oglk,nkgl->nog", EXPERTS, x[:, :, :2]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_smoothing_and_gptq_follow_any_layout(name):
    """One input channel is large, and neighbours are alike, so both must lessen the error."""
    function, noise = LAYOUTS[name], np.random.default_rng(1).normal
    x = noise(size=(200, 1, 1, 1)) + 0.2 * noise(size=(200, 4, 5, 3))
    x = np.float32(x * np.reshape([1, 30, 1, 1], (4, 1, 1)))
    stats, expected = quant.collect_statistics(function, [x]), function(x)

    def loss(**options):
        return error(quant.quantize_model(function, stats, check=False, **options)(x), expected)

    int4 = {"weights": "int4", "activations": None}
    assert loss(rounding="gptq", smooth=0.1, **int4) < 0.95 * loss(smooth=0.1, **int4) < 0.15
    assert loss(smooth=0.5) < 0.8 * loss(method="minmax")
    assert loss(method="dynamic", **FP8) < 0.05


def test_smoothing_is_the_paper_s_and_replays_from_a_plan(tmp_path):
    x = X * np.float32([20] + [1] * 39)
    stats = quant.collect_statistics(linear, [x])
    model = quant.quantize_model(linear, stats, activations=None, smooth=0.7)
    factors = abs(x).max(0) ** 0.7 / abs(W).max(1) ** 0.3
    factors = np.float64([f"{each:.4g}" for each in factors])
    assert_allclose(model(x), x / factors @ rounded(W * factors[:, None], "int8"), atol=1e-4)
    model.plan.save(tmp_path / "plan.json")
    again = quant.quantize_model(linear, plan=tmp_path / "plan.json")
    assert again.plan == model.plan
    assert_array_equal(again(x), model(x))


def test_a_format_beside_a_plan_must_be_the_plan_s():
    stats = quant.collect_statistics(linear, [X])
    plan = quant.quantize_model(linear, stats, weights="int4", activations=None, check=False).plan
    assert quant.quantize_model(linear, plan=plan, weights="int4").plan == plan
    for name in ("weights", "activations"):
        with pytest.raises(ValueError, match=f"so leave out {name}='int8'"):
            quant.quantize_model(linear, plan=plan, **{name: "int8"})


def test_a_channel_that_calibration_left_idle_still_works():
    stats = quant.collect_statistics(linear, [X * np.float32([0] + [1] * 39)])
    assert error(quant.quantize_model(linear, stats, smooth=0.5, method="dynamic")(X), X @ W) < 0.05


@given(st.integers(0, 2**32 - 1), st.integers(1, 70), st.sampled_from([4, 70]), st.integers(1, 2))
def test_gptq_equals_the_paper_s_update(seed, terms, block_size, version):
    """The reference is Optimal Brain Quantization's rule, with the inverse Hessian itself."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(50, terms)) @ rng.normal(size=(terms, terms))
    w, gram, block_size = rng.normal(size=(terms, 20)), x.T @ x, min(block_size, terms)
    packed = gptq(w[None], gram[None], FORMATS["int4"], block_size, version=version)
    inverse = np.linalg.inv(
        gram + {1: 0.01, 2: 0.1}[version] * np.diag(gram).mean() * np.eye(terms)
    )
    expected = np.empty_like(w)
    for term in np.argsort(-np.diag(gram)):
        scale = packed.scale[0, term // block_size]
        expected[term] = np.clip(np.rint(w[term] / scale), -8, 7)
        w -= np.outer(inverse[term] / inverse[term, term], w[term] - expected[term] * scale)
        inverse -= np.outer(inverse[term], inverse[term]) / inverse[term, term]
    # A near tie may fall either way in float32, and changes the rest of its column.
    same = (packed.format.unpack(packed.codes, w.shape) == expected).all(axis=0)
    assert same.sum() >= 19


def test_gptq_reads_every_batch_and_leaves_out_padding():
    tokens = (X[:, :1] + 0.1 * X).reshape(8, 8, 40)
    mask = np.broadcast_to(np.arange(8) < 6, (8, 8))
    padded = np.where(mask[..., None], tokens, 1e3 * X.reshape(8, 8, 40))
    parts = [metrix.Batch(padded[at : at + 4], mask=mask[:4]) for at in (0, 4)]
    merged = quant.Statistics.merge(*(quant.collect_statistics(linear, [it]) for it in parts))
    outputs = [
        quant.quantize_model(linear, stats, weights="int4", activations=None, rounding="gptq")(X)
        for stats in (merged, quant.collect_statistics(linear, [tokens[:, :6]]))
    ]
    assert_array_equal(*outputs)


def test_gptq_sees_into_loops_and_pools_a_shared_weight():
    square = jnp.asarray(RNG.normal(size=(40, 40)) / 7, jnp.float32)

    def function(x):
        return lax.scan(lambda h, _: (x + 0.1 * h @ square, None), x, length=2)[0] @ square

    x = X[:, :1] + 0.1 * X
    stats = quant.collect_statistics(function, [x])
    nearest, tuned = (
        quant.quantize_model(function, stats, weights="int4", activations=None, rounding=each)
        for each in ("nearest", "gptq")
    )
    assert error(tuned(x), function(x)) < 0.5 * error(nearest(x), function(x))
    assert tuned.weight_bytes() == 40 * 40 // 2 + 4 * 40


def embed(ids):
    return jnp.take(TABLE, ids, axis=0) @ MIX


def tied(ids):
    return embed(ids) @ TABLE.T


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"activations": None}, "int8"),
        ({"activations": None, "weights": "int4"}, "int4"),
        ({"activations": None, "weights": "int4", "embeddings": "int8"}, "int8"),
        ({"activations": None, "ignore": "embedding"}, "float32"),
        ({"activations": None, "embeddings": None}, None),
    ],
)
def test_embedding_tables(options, precision):
    model = quant.quantize_model(embed, check=False, **options)
    table = TABLE if precision in (None, "float32") else rounded(TABLE.T, precision).T
    expected = table[IDS] @ rounded(MIX, options.get("weights", "int8"))
    assert_allclose(model(IDS), expected, atol=1e-4)
    assert model.precisions.get("TABLE") == precision


def test_named_int8_inputs_leave_tables_in_float_unless_they_are_asked_for():
    stats = quant.collect_statistics(embed, [IDS])
    assert quant.quantize_model(embed, stats, activations="int8").precisions == {"MIX": "int8"}
    small = quant.quantize_model(embed, stats, embeddings="int8")
    assert small.precisions == {"TABLE": "int8", "MIX": "int8"}
    report = metrix.compare(embed, small, [IDS])
    assert report.weight_bytes.baseline > 3.5 * report.weight_bytes.candidate
    assert "MIX" in report.to_html()


def test_a_tied_table_is_held_once_with_smoothing_and_gptq():
    stats = quant.collect_statistics(tied, [np.arange(200)])
    options = {"block_size": 32, "smooth": 0.5, "rounding": "gptq", "embeddings": "int8"}
    model = quant.quantize_model(tied, stats, weights="int4", activations=None, **options)
    assert model.precisions == {"MIX": "int4", "TABLE": "int8"}
    assert model.weight_bytes() == TABLE.size + MIX.size // 2 + 4 * (200 + 2 * 64 + 2 * 64)
    assert error(model(IDS), tied(IDS)) < 0.1


def test_a_numpy_table_and_its_transpose_are_one_array():
    table = np.array(TABLE)

    def function(ids):
        return jnp.take(table, ids, axis=0) @ table.T @ table @ table.T

    assert as_model(function).weight_bytes(IDS) == table.nbytes
    model = quant.quantize_model(lambda i: jnp.take(table, i, axis=0) @ table.T, activations=None)
    assert error(model(IDS), table[IDS] @ table.T) < 0.02
    assert model.precisions == {"table": "int8"}
    assert model.weight_bytes() == table.size + 4 * 200


def test_a_tied_table_is_smoothed_by_half_at_most():
    stats = quant.collect_statistics(tied, [IDS])
    half, strong = (quant.quantize_model(tied, stats, smooth=it, check=False) for it in (0.5, 0.9))
    pairs = zip(half.plan.layers, strong.plan.layers, strict=True)
    assert {a.name: a.range == b.range for a, b in pairs} == {"MIX": False, "TABLE": True}


def test_a_table_that_a_layer_uses_part_of_is_held_once():
    def function(ids):
        return TABLE[ids] @ (2 * TABLE[:150]).T

    model = quant.quantize_model(function, activations=None)
    assert error(model(IDS), function(IDS)) < 0.02
    assert model.weight_bytes() == TABLE.size + 4 * 200


def test_a_look_up_does_not_unpack_the_whole_table():
    table = jnp.asarray(RNG.normal(size=(4000, 64)), jnp.float32)
    model = quant.quantize_model(
        lambda i: table[i], weights="uint4", activations=None, block_size=32
    )
    assert error(model(IDS), table[IDS]) < 0.1
    program = as_model(model).source.program(IDS)
    arguments = as_model(model).build()[1].arguments(program)
    memory = program.run.lower(arguments, [IDS]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.size


def test_bfloat16_models_keep_their_type():
    table = TABLE.astype(jnp.bfloat16)
    model = quant.quantize_model(lambda i: table[i] @ table.T, activations=None)
    assert model(IDS).dtype == jnp.bfloat16
    assert error(model(IDS), TABLE[IDS] @ TABLE.T) < 0.02
    assert model.weight_bytes() == TABLE.size + 4 * 200


def test_a_sum_too_long_for_int32_is_no_obstacle_to_weights_alone():
    w = np.ones((70_000, 1), np.float32)
    assert_allclose(quant.quantize_model(lambda x: x @ w, activations=None)(w.T), 70_000, rtol=1e-3)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("options", [FP8, {"weights": "int4", "block_size": 16}])
def test_it_lowers_for_accelerators(options, platform):
    model = jax.jit(quant.quantize_model(linear, **options))
    assert jax.export.export(model, platforms=[platform])(X).out_avals[0].shape == (64, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be one of int8, uint8, int4"),
        ({"weights": None}, "weights must be one of"),
        ({"activations": "int4"}, "activations, unless it is None, must be one of int8, float8"),
        ({"block_size": 0}, "block_size must be at least 1"),
        ({"block_size": 64}, "block_size=64 fits no layer.* has 40 weights"),
        ({"smooth": 2}, r"smooth must be finite and in \[0, 1\]"),
        ({"smooth": 0.5, "stats": None}, "smooth= needs stats"),
        ({"smooth": 0.5, "method": "mse"}, "would do nothing"),
        ({"rounding": "awq"}, "rounding must be one of"),
        ({"rounding": "gptq", "stats": None}, "needs calibration examples"),
        ({"rounding": "gptq", "stats": "saved"}, "straight from collect_statistics"),
        ({"activations": None, "method": "mse"}, "leaves the layers' inputs in float"),
        ({"activations": None, "symmetric": True}, "would do nothing"),
        ({"weights": "int4", "plan": "saved"}, "made with int8, so leave out weights='int4'"),
    ],
)
def test_options_that_do_not_fit(options, message, tmp_path):
    stats = quant.collect_statistics(linear, [X])
    for name in ("stats", "plan"):
        if options.get(name) == "saved":
            options = options | {name: tmp_path / name}
            saved = (
                stats
                if name == "stats"
                else quant.quantize_model(linear, stats, activations="int8").plan
            )
            saved.save(options[name])
    with pytest.raises(ValueError, match=message):
        quant.quantize_model(linear, **{"stats": stats} | options)


def test_a_plan_keeps_the_gptq_that_it_was_made_with(tmp_path):
    """Release 0.2 made the plan and the weight, and saving the plan again changes nothing."""
    rng, fixtures = np.random.RandomState(0), Path(__file__).parents[1] / "fixtures"
    weight, x = rng.randn(24, 5).astype("f4"), (rng.randn(64, 6) @ rng.randn(6, 24)).astype("f4")

    def model(x):
        return x @ weight

    def rebuilt(plan):
        plan.save(path := tmp_path / "plan.json")
        return quant.quantize_model(model, stats, plan=path)(np.eye(24, dtype="f4"))

    stats, old = quant.collect_statistics(model, [x]), np.load(fixtures / "plan_v2_gptq_weight.npy")
    assert error(rebuilt(quant.Plan.load(fixtures / "plan_v2_gptq.json")), old) < 1e-6
    options = {"weights": "int4", "activations": None, "block_size": 8, "rounding": "gptq"}
    new = quant.quantize_model(model, stats, smooth=None, **options)
    assert error(rebuilt(new.plan), new(np.eye(24, dtype="f4"))) == 0
    assert error(rebuilt(new.plan), old) > 0.01


@pytest.mark.parametrize("format", ["int4", "uint4"])
def test_gptq_clips_a_large_weight_whose_input_is_quiet(format):
    weight = np.random.default_rng(0).uniform(-1, 1, (1, 40, 50))
    weight[0, ::16], loudness = 2, np.where(np.arange(40) % 16, 1, 1e-3)
    errors = [
        gptq(weight, np.diag(loudness**2)[None], FORMATS[format], 16, version=version).dequantized()
        - weight
        for version in (1, 2)
    ]
    before, after = (np.linalg.norm(loudness[:, None] * each[0]) for each in errors)
    assert after < 0.9 * before


def test_gptq_is_not_led_by_one_huge_example():
    x = np.float32(X[:, :8] @ np.random.default_rng(0).normal(size=(8, 40)))
    options = {"weights": "int4", "activations": None, "rounding": "gptq", "smooth": None}
    usual, spoiled = (
        quant.quantize_model(linear, quant.collect_statistics(linear, [each]), **options)(x)
        for each in (x, np.concatenate([x[:1] * 2**12, x[1:]]))
    )
    assert error(spoiled, usual) < 1e-6
