"""One process of a `torch.distributed` run on loopback, for test_hosts.py."""

import json
import os
import sys

import jax
import torch

import metrix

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
print(json.dumps(found))
torch.distributed.destroy_process_group()
