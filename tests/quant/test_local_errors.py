import dataclasses

import jax
import numpy as np
import pytest

from metrix import Batch, quant
from metrix.quant._backends import as_quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.errors import LocalErrors

pytestmark = pytest.mark.usefixtures("quick_compiles")


def snr_db(wanted, found):
    wanted, found = (np.asarray(x).reshape(-1, x.shape[-1]) for x in (wanted, found))
    signal = ((wanted - np.median(wanted, axis=0)) ** 2).sum(1)
    return -10 * np.log10(np.mean(((found - wanted) ** 2).sum(1) / signal))


@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize(
    "options",
    [
        {"activations": "int8"},
        {"activations": "int8", "smooth": 0.5},
        {"weights": "uint4", "activations": None, "block_size": 16},
    ],
)
def test_a_simulated_layer_has_the_error_of_the_real_one(kind, options, rng):
    weight = rng.standard_normal((3, 3, 32, 24), "f4")
    x = rng.standard_normal((2, 6, 6, 32), "f4") * np.geomspace(1, 30, 32, dtype="f4")

    def model(x):
        if kind == "linear":
            return x[:, 1:5, 1:5] @ weight[0, 0]
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, weight, (1, 1), "VALID", dimension_numbers=axes)

    source = as_quantizable(model)
    real = quant.quantize_model(source, quant.collect_statistics(source, [x]), **options)
    recipe, (layer,) = real.plan._recipe, source.layers(x)
    how = recipe.scheme, recipe.ranges[layer.name], recipe.smoothing.get(layer.name)
    found = LocalErrors.on_batch(source, Batch(x)).snr_db(layer, *how)
    assert found == pytest.approx(snr_db(model(x), real(x)), abs=0.1)


def test_each_layer_follows_its_own_scheme(rng):
    params = dict(zip(["first", "second"], rng.standard_normal((2, 32, 32), "f4"), strict=True))
    x = rng.standard_normal((8, 32), "f4")

    def model(x):
        return x @ params["first"], x @ params["second"]

    plain, narrow = Scheme(dynamic=True), Scheme.of(weights="int4", activations=None, block_size=8)
    mixed, source = dataclasses.replace(plain, exceptions={"second": narrow}), as_quantizable(model)
    found, first, second = (
        source.with_scheme(each).quantized(dict.fromkeys(params))(x)
        for each in (mixed, plain, narrow)
    )
    np.testing.assert_array_equal(found, [first[0], second[1]])
    assert not np.array_equal(first[1], second[1])
