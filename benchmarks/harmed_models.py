"""Simulated pairs of models, of which the second is harmed in a known way.

Each metric is a plain NumPy function of totals that add up over the examples. That gives the true
value of a whole population, and the value less any fold, without metrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import metrix
from metrix._statistics.support import Support

CLUSTER_SIZE, TOKENS, CLASSES, LEVELS = 5, 8, 10, 16


def skewed(rng, count):
    """Log-normal numbers with sigma 1 and mean 1."""
    return rng.lognormal(-0.5, 1, count)


# How much each example is harmed: the chance that an answer is spoiled, or the loss that is added.
HARMS = {
    "even": lambda rng, count: np.full(count, 0.05),
    "rare": lambda rng, count: 1.0 * (rng.random(count) < 0.02),
    "skewed": lambda rng, count: 0.05 * skewed(rng, count),
    "clustered": lambda rng, count: 0.05 * skewed(rng, count // CLUSTER_SIZE).repeat(CLUSTER_SIZE),
}


class Population(NamedTuple):
    """Examples along the first axis. `outputs` and `totals` are those of both models."""

    metric: Any
    labels: np.ndarray | None
    outputs: list[np.ndarray]
    totals: list[np.ndarray]
    value: Callable[[np.ndarray], np.ndarray]
    support: Callable[[np.ndarray], Support] | None = lambda totals: Support.of_each(totals[1])


def mean(totals):
    return totals[..., 0] / totals[..., 1]


def sums(by_token):
    return np.stack([by_token.sum(1, np.float64), np.full(len(by_token), by_token.shape[1])], 1)


def right_and_spoiled(rng, harm, share, tokens):
    right = rng.random((len(harm), tokens)) < share
    return [right, right & (rng.random(right.shape) >= harm[:, None])]


def accuracy(rng, harm, tokens=1):
    hits = right_and_spoiled(rng, harm, 0.8, tokens)
    outputs = [each.astype(np.int32).squeeze() for each in hits]
    return Population(metrix.Accuracy(), outputs[0] * 0 + 1, outputs, list(map(sums, hits)), mean)


def token_accuracy(rng, harm):
    return accuracy(rng, harm, TOKENS)


def word_error_rate(rng, harm):
    hits = right_and_spoiled(rng, harm, 0.95, TOKENS)
    words = np.array(list("abcdefgh"))
    texts = [np.array(list(map(" ".join, np.where(each, words, "x")))) for each in hits]
    labels = np.full(len(harm), " ".join(words))
    totals = [sums(~each) / TOKENS for each in hits]  # Its rows are sentences, not words.
    return Population(metrix.create("wer"), labels, texts, totals, mean)


def macro_f1(rng, harm):
    shares = 0.65 ** np.arange(CLASSES)  # The rarest class has 0.7% of the rows.
    labels, eye = rng.choice(CLASSES, len(harm), p=shares / shares.sum()), np.eye(CLASSES)
    wrong = (labels + rng.integers(1, CLASSES, len(harm))) % CLASSES
    outputs = [np.where(each[:, 0], labels, wrong) for each in right_and_spoiled(rng, harm, 0.9, 1)]

    def value(totals):
        right, labelled, predicted = np.split(totals, 3, axis=-1)
        return np.nanmean(2 * right / (labelled + predicted), axis=-1)

    def support(totals):
        return Support.of_mean(totals[CLASSES:-CLASSES])

    totals = [np.hstack([eye[labels] * eye[each], eye[labels], eye[each]]) for each in outputs]
    metric = metrix.F1(num_classes=CLASSES, average="macro")
    return Population(metric, labels, outputs, totals, value, support)


def auroc(rng, harm):
    labels = (rng.random(len(harm)) < 0.3).astype(np.int32)
    own, spoiled = (rng.binomial(LEVELS - 1, 0.4 + 0.2 * each) for each in (labels, 1 - labels))
    levels = [own, np.where(rng.random(len(harm)) < harm, spoiled, own)]

    def value(totals):
        negatives, positives = np.split(totals, 2, axis=-1)
        beaten = negatives.cumsum(-1) - negatives / 2
        return (positives * beaten).sum(-1) / positives.sum(-1) / negatives.sum(-1)

    def support(totals):
        return Support.of_any(totals.reshape(2, -1).sum(1))

    totals = [np.eye(2 * LEVELS)[labels * LEVELS + each] for each in levels]
    outputs = [np.float32(each / LEVELS) for each in levels]
    return Population(metrix.AUROC(), labels, outputs, totals, value, support)


def perplexity(rng, harm):
    own = 0.2 + rng.gamma(4, 0.5, (len(harm), TOKENS))
    added = rng.normal(harm[:, None], 0.03, own.shape)
    losses = [own, own + added]
    outputs = [np.stack([np.exp(-each), -np.expm1(-each)], axis=-1) for each in losses]
    labels, totals = np.zeros(own.shape, np.int32), list(map(sums, losses))
    return Population(metrix.Perplexity(), labels, outputs, totals, lambda x: np.exp(mean(x)))


def kl_divergence(rng, harm):
    divergences = (harm[:, None] + 0.002) * rng.exponential(size=(len(harm), TOKENS))
    gap = np.arccosh(np.exp(divergences))  # From logits (0, 0) to (g, -g) it is log(cosh(g)).
    logits = np.stack([gap, -gap], axis=-1)
    totals = [sums(0 * gap), sums(divergences)]
    return Population(None, None, [0 * logits, logits], totals, mean, support=None)


METRICS = {
    "accuracy": accuracy,
    "token accuracy": token_accuracy,
    "macro F1": macro_f1,
    "AUROC": auroc,
    "WER": word_error_rate,
    "perplexity": perplexity,
    "KL": kl_divergence,
}
