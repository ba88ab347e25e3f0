"""One process of a `torch.distributed` run on loopback, for test_hosts.py."""

import json
import os
import sys

import jax
import torch

import metrix


class Noting(metrix.EvalMetric):
    seen = []  # noqa: RUF012

    def reset(self):
        super().reset()
        self.seen.clear()

    def update(self, labels, preds):
        self.seen.extend(preds)
        self.sum_metric += sum(preds)
        self.num_inst += len(preds)


class Reading(Noting):
    def get(self):
        return self.name, max(self.seen)


jax.config.update("jax_disable_most_optimizations", True)
rank, folder = int(sys.argv[1]), sys.argv[2]
os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
metric, found = metrix.create(["acc", metrix.np(lambda y, p: (p.sum(), len(p)), "ones")]), {}
metric.update(torch.ones(4), torch.full((4,), rank))
try:
    metrix.sync(metric)
except RuntimeError as error:
    found["unconnected"] = str(error)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
synced = metrix.sync(metrix.sync(metric))
found |= {"values": synced.get()[1], "rows": [member.num_inst for member in synced.metrics]}

# Both ranks hold the same rows, as under tensor parallelism, so each is a data-parallel group.
metric, groups = metrix.Sum(), [torch.distributed.new_group([each]) for each in range(2)]
metric.update(None, torch.ones(4))
found["sums"] = [metrix.sync(metric, group).get()[1] for group in (groups[rank], None)]
own = Noting("noting")
own.update(None, [rank])
found["noting"] = metrix.sync(own).get()[1], list(Noting.seen)
reading = Reading("reading")
reading.update(None, [rank])
for name, call in {
    "other group": lambda: metrix.sync(metric, groups[1 - rank]),
    "class state": lambda: metrix.sync(reading),
}.items():
    try:
        call()
    except TypeError as error:
        found[name] = str(error)
print(json.dumps(found))
torch.distributed.destroy_process_group()
