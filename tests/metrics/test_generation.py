"""The metrics of language models: samples, distributions, answers and entities."""

import collections
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import metrix
from tests import routes
from tests.metrics.feeding import assert_close, value

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_pass_at_k_is_the_published_estimate(rng):
    right, mask = rng.random((40, 200)) < rng.random((40, 1)) ** 8, rng.random((40, 200)) < 0.8
    weight, counts = rng.random(40), zip(mask.sum(1), (right & mask).sum(1), strict=True)
    each = [1 - math.comb(n - c, 10) / math.comb(n, 10) for n, c in counts]
    found = value(metrix.create("pass@10"), None, right, mask=mask, weight=weight, parts=3)
    assert_close(found, np.average(each, weights=weight))


def test_pass_at_k_sets_aside_scores_and_questions_with_too_few_samples():
    metric = metrix.PassAtK(2)
    metric.update(None, [[1, 0], [0.5, 0], [1, 7]], mask=[[1, 1], [1, 1], [1, 0]])
    assert metric.invalid_counts() == {"bad_prediction": 1, "too_few_samples": 1}
    with pytest.raises(ValueError, match="fewer than k=2"):
        metric.update(None, [[1], [0]])


@pytest.mark.parametrize("spell", [lambda x: x - 2, lambda x: x + 2**60, lambda x: x.astype(str)])
def test_a_tied_vote_goes_to_the_answer_seen_first(rng, spell):
    labels, samples = rng.integers(4, size=200), rng.integers(4, size=(200, 6))
    mask = (rng.random((200, 6)) < 0.7) | (np.arange(6) == 3)
    votes = (collections.Counter(row[kept]) for row, kept in zip(samples, mask, strict=True))
    wanted = np.mean(labels == [each.most_common(1)[0][0] for each in votes])
    found = value(metrix.MajorityVote(), spell(labels), spell(samples), mask=mask, parts=2)
    assert_close(found, wanted)


def test_answers_that_could_never_match_are_refused():
    with pytest.raises(TypeError, match="all strings or all numbers"):
        metrix.MajorityVote().update([42], [["42", "42"]])


def scipys(a, b):
    p, q = (special.log_softmax(x.astype("f8"), -1) for x in (a, b))
    gaps = np.subtract(p, q, where=np.exp(p) > 0, out=np.zeros_like(p))
    return [(np.exp(p) * gaps).sum(-1).mean(), stats.entropy(np.exp(p), axis=-1).mean()]


@pytest.mark.parametrize("route", ["numpy", "xla"])
def test_divergence_and_entropy_match_scipy(rng, route):
    a, noise = 3 * rng.standard_normal((2, 8, 3000), "f4")
    masked = np.where(noise > 4, -np.inf, a)
    cases = [(a, noise), (0 * a, 9 * a), (a, a + 1000 + noise / 9), (masked, masked + noise / 9)]
    for (p, q), tolerance in [*((case, 1e-6) for case in cases), ((a, a + noise / 3000), 1e-3)]:
        with routes.forced(route):
            kl = value(metrix.KLDivergence(from_logits=True), p, q)
            entropy = value(metrix.Entropy(from_logits=True), None, p)
        np.testing.assert_allclose([kl, entropy], scipys(p, q), tolerance)
    with routes.forced(route):
        assert value(metrix.KLDivergence(from_logits=True), a, masked) == np.inf


def test_distributions_may_be_probabilities_or_a_head(rng):
    hidden, kernel, a = (rng.standard_normal(x, "f4") for x in [(2, 3, 4), (4, 5), (2, 3, 5)])
    wanted = scipys(a, hidden @ kernel)[0], scipys(hidden @ kernel, a)[1]
    both = metrix.create(["kl", "entropy"], from_logits=True)
    both.update(a, metrix.LinearHead(jnp.asarray(hidden), jnp.asarray(kernel)))
    assert_close(both.get()[1], wanted)
    p, q = (special.softmax(x, -1).swapaxes(1, 2) for x in (a, hidden @ kernel))
    assert_close(value(metrix.create(["kl", "entropy"], axis=1), p, q), wanted)
    for scores, axis in ((a, -1), (p, -1)):
        with pytest.raises(metrix.InvalidInputError, match="from_logits=True"):
            value(metrix.Entropy(axis=axis), None, scores)


def test_bits_per_byte(rng):
    lengths, labels, logits = [1, 4, 0, 2], rng.integers(-1, 4, 50), rng.normal(size=(50, 6))
    losses = -special.log_softmax(logits, 1)[np.arange(50), labels][labels >= 0]
    metric = metrix.BitsPerByte(lengths, from_logits=True, ignore_label=-1)
    wanted = losses.sum() / np.take(lengths, labels[labels >= 0]).sum() / np.log(2)
    assert_close(value(metric, labels, logits, parts=2), wanted)
    metric.update([5], logits[:1])
    assert metric.invalid_counts() == {"bad_label": 1}


@pytest.mark.parametrize(
    ("references", "answer", "wanted"),
    [
        (["The cat, the cat!"], "a cat", 2 / 3),
        (["red fox", "quick brown fox"], "brown fox", 0.8),
        ([""], "the", 1),
        (["yes"], "", 0),
    ],
)
def test_token_f1_follows_squad(references, answer, wanted):
    assert_close(metrix.evaluate("token_f1", [references], [answer]), wanted)


@pytest.mark.parametrize(
    ("labels", "preds", "wanted"),
    [
        ("B-A I-A O", "I-A I-A O", 1),
        ("B-A I-A B-A", "B-A I-A I-A", 0),
        ("B-A I-B I-B O", "B-A B-B I-B B-A", 0.8),
        ("B-A E-A S-A I-A", "B-A I-A B-A B-A", 1),
        ("O O", "O O", 0),
    ],
)
def test_entities_follow_conll(labels, preds, wanted):
    assert_close(metrix.evaluate("entity_f1", [labels.split(), []], [preds.split(), []]), wanted)


def test_what_is_no_list_of_tags_is_refused():
    with pytest.raises(TypeError, match="a list of tags for each sentence"):
        metrix.EntityF1().update(["B-A", "I-A"], ["B-A", "O"])
    with pytest.raises(ValueError, match="2 true tags and 1 predicted"):
        metrix.EntityF1().update([["O", "O"]], [["O"]])
    with pytest.raises(metrix.InvalidInputError, match="turn ids into tags"):
        metrix.evaluate("entity_f1", [[0, 1]], [[0, 1]])


def test_token_f1_ignores_an_empty_reference_among_others_as_squad_does():
    metric = metrix.TokenF1()
    metric.update([["the", "Nile"], ["the"]], ["", ""])
    assert metric.get()[1] == 0.5
