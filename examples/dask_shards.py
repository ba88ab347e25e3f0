"""Evaluates shards of the UCI digits on Dask workers, and merges their states.

Needs `pip install "dask[distributed]" scikit-learn`.
"""

import functools

import jax
import numpy as np
from dask.distributed import Client
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import metrix


def evaluate(shard, model, metric):
    pictures, labels = shard
    state = metric.accumulate(metric.init(), labels, model.predict_proba(pictures))
    return jax.device_get(state)


def main():
    pictures, labels = load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=1000).fit(pictures[:1000], labels[:1000])
    held_out = pictures[1000:], labels[1000:]
    shards = list(zip(*(np.array_split(x, 4) for x in held_out), strict=True))
    metric = metrix.create(["acc", "ce", metrix.F1(num_classes=10)])

    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        states = client.gather(client.map(evaluate, shards, model=model, metric=metric))

    print("on two workers:", metric.compute(functools.reduce(metric.merge, states)))
    print("in one batch:  ", metric.compute(evaluate(held_out, model, metric)))


if __name__ == "__main__":
    main()
