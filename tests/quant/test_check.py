"""The warning that quantizing has ruined a model."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from metrix import quant

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 64)).astype(np.float32)
WEIGHTS = {name: np.eye(64, dtype=np.float32) for name in ("before", "fragile", "after")}
OFFSET = np.float32([5000] + [0] * 63)


def fragile(x):
    return ((x @ WEIGHTS["before"] + OFFSET) @ WEIGHTS["fragile"] - OFFSET) @ WEIGHTS["after"]


def test_a_model_without_statistics_is_checked_on_its_first_batch_only():
    model = quant.quantize_model(fragile, activations="int8")
    jax.jit(model)(X)  # There are no values to check here.
    with pytest.warns(RuntimeWarning, match=r"int8 ruins 'fragile'\. On its first batch.* smooth="):
        model(X)
    model(X)
    assert "On its first batch" in str(model)
    quant.quantize_model(fragile, activations="int8", check=False)(X)


def test_harm_to_a_language_model_is_seen_behind_its_offsets():
    """As in GPT-2, one large feature moves all of a row's logits, and hides the noise."""
    head = np.float32(RNG.normal(0, 0.3, (64, 300)))
    head[0] = 0.3
    x = X * np.float32([120] + [1] * 63)

    def model(x):
        return jnp.where(np.arange(300) == 7, -jnp.inf, x @ head)

    stats = quant.collect_statistics(model, [x])
    with pytest.warns(RuntimeWarning, match="most likely to help is smooth=0.8") as caught:
        ruined = quant.quantize_model(model, stats, activations="int8")
    before, after = (log_softmax(np.delete(np.float64(f(x)), 7, 1), 1) for f in (model, ruined))
    divergence = np.mean(np.sum(np.exp(before) * (before - after), axis=1))
    assert f"KL divergence is {divergence:.2g}" in str(caught[0].message)
    assert float(re.search(r"ratio is (\S+) dB", str(ruined))[1]) > 20
    quant.quantize_model(
        model, stats, activations="int8", smooth=0.8
    )  # The advice works: this doesn't warn.


def test_the_advice_for_a_four_bit_table():
    table = jnp.asarray(RNG.normal(size=(50, 64)) + OFFSET / 100, jnp.float32)

    def model(ids):
        return (table[ids] - OFFSET / 100) @ WEIGHTS["after"]

    options = {"weights": "int4", "activations": None}
    with pytest.warns(RuntimeWarning, match=r"int4 ruins 'table'\. .* is embeddings=\"int8\""):
        quant.quantize_model(model, **options)(np.arange(50))
    quant.quantize_model(model, embeddings="int8", **options)(np.arange(50))


def test_a_divergence_is_ruin_sooner_by_token_than_by_example(recwarn):
    head = np.float32(np.random.default_rng(0).laplace(0, 0.65, (64, 300)))
    for x, warnings in [(X, 0), (X.reshape(4, 8, 64), 1)]:
        int4 = quant.quantize_model(lambda x: x @ head, weights="int4")
        int4(x)
        assert 0.1 < float(re.search(r"divergence is ([\d.]+)", str(int4))[1]) < 0.3
        assert len(recwarn) == warnings
