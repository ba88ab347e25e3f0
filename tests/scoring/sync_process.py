"""One of two processes that score and compare their own batches, for test_sync.py."""

import sys

import numpy as np

import metrix

RNG = np.random.default_rng(0)
A, LABELS = RNG.standard_normal((60, 6)), RNG.integers(6, size=60)
B = A + RNG.standard_normal(A.shape) / 2


class Plain(metrix.EvalMetric):
    def update(self, labels, preds):
        self.sum_metric += float(np.sum(preds))
        self.num_inst += len(preds)


def results(parts, sync):
    pairs = [(rows, LABELS[rows]) for rows in parts]
    clustered = [metrix.Batch(*pair, cluster=pair[0] % 12) for pair in pairs]
    metrics = ["acc", metrix.CrossEntropy(from_logits=True), Plain("plain")]
    score = metrix.score(A.__getitem__, pairs, sync=sync)
    reports = [
        metrix.compare(A.__getitem__, B.__getitem__, *given, sync=sync)
        for given in ([pairs], [clustered, metrics])
    ]
    return [score.metrics, score.num_examples, *(each.to_json() for each in reports)]


if __name__ == "__main__":
    import json

    kind, rank, where = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if kind == "jax":
        import jax

        jax.distributed.initialize(
            f"127.0.0.1:{where}", 2, rank, coordinator_bind_address=f"127.0.0.1:{where}"
        )
    else:
        import torch

        torch.distributed.init_process_group("gloo", f"file://{where}", rank=rank, world_size=2)
    own = np.split(np.arange(60), [20])[rank]
    found = results(np.split(own, len(own) // 10), sync=True)
    try:
        results([own] * rank, sync=True)
    except ValueError as error:
        print(json.dumps([*found, str(error)]))
    if kind == "torch":
        torch.distributed.destroy_process_group()
