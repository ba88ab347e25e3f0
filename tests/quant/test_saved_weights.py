"""Packed weights in a file: they load with the same outputs, or are refused clearly."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from metrix import quant
from metrix.quant._files import WeightsFile

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHTS, PLAN = FIXTURES / "weights_v1.safetensors", FIXTURES / "plan_v2.json"
NEWEST = FIXTURES / "weights_v2.safetensors"
SHAPES = {"tokens": (9, 8), "kinds": (3, 8), "mix": (8, 8), "bias": (8,)}
PARAMS = {
    name: jnp.asarray(
        np.sin(np.arange(np.prod(shape)) ** 2.0 + len(name)).reshape(shape), "float32"
    )
    for name, shape in SHAPES.items()
}
IDS = np.arange(9)
# The fixtures were made with these options.
OPTIONS = {"weights": "uint4", "embeddings": "int8", "block_size": 4, "smooth": 0.5}


def network(params, ids):
    x = params["tokens"][ids] + params["kinds"][ids % 3]
    return (x @ params["mix"] + params["bias"]) @ params["tokens"].T


MODEL = functools.partial(network, PARAMS)


@pytest.fixture(scope="module")
def stats():
    return quant.collect_statistics(MODEL, [IDS])


@pytest.mark.parametrize(
    "options",
    [
        {},
        OPTIONS | {"rounding": "gptq"},
        {"weights": "float8_e5m2", "activations": "float8_e4m3fn", "ignore": "tokens"},
    ],
)
def test_saved_weights_give_the_same_outputs(stats, options, tmp_path):
    model = quant.quantize_model(MODEL, stats, **options)
    model.save_weights(tmp_path / "file")
    loaded = quant.load_weights(MODEL, tmp_path / "file")
    assert (loaded.plan, loaded.weight_bytes()) == (model.plan, model.weight_bytes())
    assert_array_equal(loaded(IDS), model(IDS))


def test_they_are_packed_and_load_in_a_new_process(stats, tmp_path):
    model = quant.quantize_model(MODEL, stats, weights="int4", activations=None, rounding="gptq")
    model.save_weights(path := tmp_path / "file")
    sizes = {name: it.nbytes for name, it in load_file(path).items() if name.endswith("codes")}
    assert sizes == {"kinds/codes": 12, "mix/codes": 32, "tokens/codes": 36}
    code = f"""
import runpy
test = runpy.run_path({__file__!r})
print(test["quant"].load_weights(test["MODEL"], {str(path)!r})(test["IDS"]).tolist())
"""
    printed = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    # The new process compiles with other options, which may add in another order.
    assert_allclose(json.loads(printed.stdout), model(IDS), atol=1e-5)


def test_the_stored_versions_load(stats):
    today = quant.quantize_model(MODEL, stats, **OPTIONS)
    files = [quant.load_weights(MODEL, each) for each in (WEIGHTS, NEWEST)]
    for stored in (*files, quant.quantize_model(MODEL, plan=PLAN)):
        assert stored.precisions == {"kinds": "int8", "mix": "uint4", "tokens": "int8"}
        assert_allclose(stored(IDS), today(IDS), atol=1e-4)


@pytest.mark.parametrize("changed", SHAPES)
def test_weights_of_another_model_are_refused(changed):
    other = functools.partial(network, PARAMS | {changed: 1.1 * PARAMS[changed]})
    with pytest.raises(ValueError, match=f"are of another model: .* weights in '{changed}'"):
        quant.load_weights(other, WEIGHTS)


@pytest.mark.parametrize("changed", SHAPES)
def test_weights_with_the_same_checksum_are_refused(stats, changed, tmp_path):
    quant.quantize_model(MODEL, stats, check=False, **OPTIONS).save_weights(path := tmp_path / "it")
    array = PARAMS[changed]
    tuned = array + 0.02 * jnp.sign(array) * (-1) ** jnp.arange(8)
    for other in (-array, array[::-1], tuned, array * 1.005):
        with pytest.raises(ValueError, match=f"of another model: .* weights in '{changed}'"):
            quant.load_weights(functools.partial(network, PARAMS | {changed: other}), path)
    rounded = array.astype("bfloat16").astype("float32")
    quant.load_weights(functools.partial(network, PARAMS | {changed: rounded}), path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "cut short"),
        (lambda content: PLAN.read_bytes(), "not a metrix weights file"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "fail their checksum"),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 9'), "upgrade metrix"),
        (lambda content: content.replace(b'size\\": 4', b'size\\": 2'), "don't fit"),
        (lambda content: content.replace(b'size\\": 4', b'size\\": 0'), "damaged plan"),
    ],
)
def test_a_damaged_file_is_refused(spoil, message, tmp_path):
    (tmp_path / "file").write_bytes(spoil(WEIGHTS.read_bytes()))
    with pytest.raises(ValueError, match=message):
        quant.load_weights(MODEL, tmp_path / "file")


def test_no_flipped_bit_gives_another_model(rng, tmp_path):
    content, saved = NEWEST.read_bytes(), WeightsFile.read(NEWEST)
    in_a_range = content.index(b".", content.index(b'range\\":[')) + 1
    for at in [in_a_range, *rng.integers(len(content), size=300)]:
        spoiled = bytearray(content)
        spoiled[at] ^= 1
        (tmp_path / "file").write_bytes(spoiled)
        try:
            loaded = WeightsFile.read(tmp_path / "file")
        except ValueError:
            continue
        assert at != in_a_range
        np.testing.assert_equal((loaded.recipe, loaded.arrays), (saved.recipe, saved.arrays))


def test_a_missing_weight_is_not_quantized_anew(tmp_path):
    saved = WeightsFile.read(WEIGHTS)
    arrays = {name: it for name, it in saved.arrays.items() if not name.startswith("mix")}
    saved._replace(arrays=arrays).write(tmp_path / "file")
    with pytest.raises(ValueError, match="lacks 'mix/codes'"):
        quant.load_weights(MODEL, tmp_path / "file")


def test_another_tool_s_safetensors_are_refused(tmp_path):
    save_file({"mix": np.asarray(PARAMS["mix"])}, tmp_path / "file")
    with pytest.raises(ValueError, match="is not a metrix weights file"):
        quant.load_weights(MODEL, tmp_path / "file")
