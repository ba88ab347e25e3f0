"""One process of a run on loopback, for test_hosts.py. It prints what it found as JSON."""

import json
import os
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import metrix

port, index, count, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, count, index, coordinator_bind_address=address, heartbeat_timeout_seconds=30
)
found = {}


def report(name, metric):
    synced = metrix.sync(metric)
    found[name] = [synced.get()[1], synced.get_global()[1]]
    return synced


def refusal(name, call):
    try:
        call()
    except (TypeError, ValueError) as error:
        found[name] = str(error)


def total(_, preds):
    return preds.sum(), preds.size


# The last process sees no data.
metric = metrix.create(["sum", "max", metrix.np(total)])
if index < count - 1:
    metric.update(None, np.float32([2**30, index]))
    metric.reset_local()
    metric.update(None, [10.0 + index])
report("own rows", metric)
synced = report("again", metric)
report("of a synced one", synced)
synced.update(None, [1.0])
report("and more rows", synced)

# The processes keep different numbers of rows.
metric = metrix.Quantile(exact=True)
metric.update(None, np.full(3 * index, 10.0 * index))
metric.reset_local()
metric.update(None, [float(index)])
report("kept rows", report("kept rows", metric))

# Each cluster has one row in every process.
clustered = metrix.Bootstrap("mean")
clustered.update(None, np.arange(20.0) + index, cluster=np.arange(20).astype(str))
found["clusters"] = metrix.sync(clustered).interval()

mesh = Mesh(np.array(jax.devices()), "rows")
values = jax.make_array_from_process_local_data(NamedSharding(mesh, P("rows")), np.ones(4, "f4"))
metric.reset()
metric.update(None, values)
metric.update(None, np.full(4, 3.0))
report("kept rows of global arrays", metric)
metric = metrix.Sum()
metric.update(None, values)
metric.reset_local()
metric.update(None, [100.0])
report("global arrays", metric)
metrix.save(metric, f"{folder}/{index}.metrix")
report("loaded", metrix.load(f"{folder}/{index}.metrix"))


def reduced(values):
    return metric.all_reduce(metric.accumulate(metric.init(), None, values), "rows")


metric.reset()
metric.merge_state(
    jax.jit(jax.shard_map(reduced, mesh=mesh, in_specs=P("rows"), out_specs=P()))(values)
)
metric.merge_state(metric.accumulate(metric.init(), None, values))
stacked = jax.pmap(reduced, "rows")(np.ones((2, 2), "f4"))
state = jax.tree.map(lambda x: np.asarray(x.addressable_data(0)).reshape(x.shape[1:]), stacked)
metric.merge_state(state)
report("all_reduce", metric)
refusal("mixed", lambda: metric.merge_state(metric.accumulate(state, None, [1.0])))
refusal("different", lambda: metrix.sync(metrix.TopKAccuracy(2 if index else 3)))
if index:
    metric.reset_local()
refusal("out of step", lambda: metrix.sync(metric))

metric.reset()
stacked = jax.jit(jax.vmap(reduced, axis_name="rows"))(np.full((8, 1), index + 1, "f4"))
metric.merge_state(jax.tree.map(lambda x: x[0], stacked))
report("over vmap", metric)

print(json.dumps(found), flush=True)
if index == count - 1:
    os._exit(0)
try:
    metrix.sync(metrix.Sum())
except Exception:
    os._exit(9)
print("sync returned without the last process", flush=True)
os._exit(0)
