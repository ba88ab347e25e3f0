"""A small made-up language model, whose logits for a token depend on that token alone."""

import numpy as np
from scipy.special import log_softmax

WORDS = 50


def table(vocabulary, seed=0, spread=3):
    return spread * np.random.default_rng(seed).standard_normal((WORDS, vocabulary), "f4")


def model_of(logits):
    return lambda inputs: logits[inputs["input_ids"] % WORDS]


def sequences(rows, length, vocabulary, seed=1):
    ids = np.random.default_rng(seed).integers(vocabulary, size=(rows, length))
    return [{"input_ids": part} for part in np.split(ids, rows // 2)]


def reference(a, b, batches):
    """For each scored token, the KL divergence and both models' log-probabilities of it."""
    ids = np.concatenate([batch["input_ids"] for batch in batches])
    p, q = (log_softmax(x.astype("f8"), axis=1) for x in (a, b))
    at = ids[:, :-1] % WORDS, ids[:, 1:]
    with np.errstate(invalid="ignore"):
        return np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum(axis=1)[at[0]], p[at], q[at]
