"""Top-k accuracy and cross-entropy of a stream of batches, by metrix and by NumPy.

Each function takes the batches and the work, and returns a function that runs the whole stream,
reads the result, and gives the values in the order of the work. Work is a sequence of `k`s for
top-k accuracy and "ce" for cross-entropy from logits.
"""

import jax
import numpy as np

import metrix
from benchmarks.streams import streaming


def with_metrix(batches, work, axis=-1):
    members = [
        metrix.CrossEntropy(from_logits=True, axis=axis)
        if k == "ce"
        else metrix.Accuracy(axis)
        if k == 1
        else metrix.TopKAccuracy(k, axis=axis)
        for k in work
    ]
    return streaming(metrix.create(members) if len(members) > 1 else members[0], batches)


def with_numpy(batches, work, how):
    (k,) = work
    leaders = {
        "argsort": lambda scores: np.argsort(scores, axis=-1)[..., -k:],
        "argpartition": lambda scores: np.argpartition(scores, -k, axis=-1)[..., -k:],
        "argmax": lambda scores: np.argmax(scores, axis=-1)[..., None],
    }[how]

    def run():
        hits = sum(np.count_nonzero(leaders(x) == y[..., None]) for y, x in batches)
        return [hits / sum(y.size for y, _ in batches)]

    return run


def plain_read(batches):
    def run():
        jax.block_until_ready([scores.max() for _, scores in batches])

    return run
