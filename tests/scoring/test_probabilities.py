"""The KL divergence is right whether a model ends in logits, a softmax or a log-softmax."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import metrix
from metrix import Batch, quant

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
A, B = (RNG.normal(0, 2, (40, 1000)).astype(np.float32) for _ in range(2))
P, Q = special.softmax(A, axis=1), special.softmax(B, axis=1)
KL = stats.entropy(np.float64(P), np.float64(Q), axis=1)


def compare(a, b, *arguments, size=40, **options):
    batches = np.arange(len(a)).reshape(-1, size)
    return metrix.compare(
        lambda rows: a[rows], lambda rows: b[rows], list(batches), *arguments, **options
    )


@pytest.mark.parametrize(("a", "b"), list(itertools.product([A, P, np.log(P)], [B, Q, np.log(Q)])))
def test_each_model_is_read_as_what_it_gives(a, b):
    report = compare(a, b)
    assert report.kl_divergence == pytest.approx(KL.mean(), rel=1e-5)
    assert report.verdict(0.01, "kl_divergence") == "fail"


def test_a_softmax_in_few_bits_is_still_one():
    narrow = compare(P, P.astype(np.float16))
    assert 0 < narrow.kl_divergence < 1e-5
    assert compare(P.astype(jax.numpy.bfloat16), Q).kl_divergence == pytest.approx(KL.mean(), 0.01)
    assert compare(P, np.floor(Q * 256) / 256).kl_divergence > KL.mean()


def test_logits_whose_first_batch_sums_to_1_are_logits():
    a, b = np.float32([[0.3, 0.7], [2, -1]]), np.float32([[0.9, 0.1], [0, 3]])
    expected = stats.entropy(special.softmax(a, axis=1), special.softmax(b, axis=1), axis=1).mean()
    assert compare(a, b, size=1).kl_divergence == pytest.approx(expected)


def test_a_sigmoids_divergence_is_not_judged():
    a, b = special.expit(A), special.expit(B)
    with pytest.raises(ValueError, match="neither logits nor probabilities"):
        compare(a, b).verdict(0.1, "kl_divergence")
    assert compare(a, b, from_logits=True).kl_divergence < 0.2


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (P, {"from_logits": True}, "each row of them is a distribution"),
        (A, {"from_logits": False}, "some are negative"),
        (np.log(P), {"from_logits": False}, "some are negative"),
        (A, {"from_logits": True, "task": "embedding"}, "is for class scores"),
    ],
)
def test_outputs_that_contradict_from_logits_are_an_error(a, options, message):
    with pytest.raises(ValueError, match=message):
        compare(a, a, **options)


def test_a_softmax_is_not_scored_as_logits():
    ids = np.arange(40).reshape(4, 10)
    with pytest.raises(ValueError, match=r"perplexity reads logits, but .* from_logits=False"):
        metrix.score(lambda x: P[x], [ids], task="next_token")
    found = metrix.score(lambda x: P[x], [ids], "perplexity", task="next_token").metrics
    assert found["perplexity"] == pytest.approx(np.exp(-np.log(P[ids[:, :-1], ids[:, 1:]]).mean()))


def test_the_figures_are_weighted():
    weight, b = np.arange(40) % 4, A + B / 3
    weighted = metrix.compare(lambda x: A[x], lambda x: b[x], [Batch(np.arange(40), weight=weight)])
    repeated = compare(A.repeat(weight, axis=0), b.repeat(weight, axis=0), size=60)
    for name in ("agreement", "kl_divergence", "kl_median", "cosine", "snr_db", "logit_snr_db"):
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name))


def test_tuning_and_the_quantizers_check_see_through_a_softmax():
    weight, x = A[:8], RNG.normal(size=(32, 8)).astype(np.float32)

    def model(x):
        return jax.nn.softmax(x @ weight)

    calibration = quant.collect_statistics(model, [x])
    int8, report = quant.tune(
        model, calibration, [x], max_drop=0.1, metric="kl_divergence", progress=False
    )
    each_row = stats.entropy(model(x), int8(x), axis=1)
    assert report.kl_divergence == pytest.approx(each_row.mean(), rel=0.3)
    checked = quant.quantize_model(model, calibration, method=int8.plan.method)
    assert f"KL divergence is {each_row.mean():.2g})" in str(checked)
