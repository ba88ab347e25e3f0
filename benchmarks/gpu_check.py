"""Compiles `accumulate` for an H100, which need not be there, and holds it to its budgets.

Run it with `make gpu-check`. No program is run, so it says nothing of times or values.
"""

import sys
from typing import NamedTuple

import jax
from jax import ShapeDtypeStruct as Shaped
from jax.experimental import topologies

import metrix
from benchmarks.harness import print_table
from benchmarks.hlo import Module

# An H100 SXM, as the text of XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
runtime_version { major: 12 minor: 8 }
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
SCORES = [((32, 10), "float32"), ((208, 1000), "float32"), ((4096, 1000), "float32")]
SCORES += [((512, 50257), "bfloat16"), ((8192, 128256), "bfloat16")]
# Each buffer is padded, so even the temporaries of a few numbers can outgrow a tiny input.
NEGLIGIBLE_BYTES = 2**14
# What twenty scalar members may launch beyond what one does.
EXTRA_LAUNCHES = 2


class Cost(NamedTuple):
    launches: int
    reads: int | None
    temporary_bytes: int
    round_trips: int
    branches: int


def cost_of(function, state, inputs):
    """What `function(state, **inputs)` takes. The reads are those of the input read most often."""
    (h100,) = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=H100
    ).devices
    there = jax.NamedSharding(jax.sharding.Mesh([h100], "gpu"), jax.P())
    operands = jax.tree.map(lambda x: Shaped(x.shape, x.dtype, sharding=there), (inputs, state))
    jitted = jax.jit(lambda inputs, state: function(state, **inputs), keep_unused=True)
    # Autotuning would run kernels.
    program = jitted.lower(*operands).compile({"xla_gpu_autotune_level": 0})
    module, sizes = Module(program.as_text()), [x.size for x in jax.tree.leaves(inputs)]
    return Cost(
        module.launches(),
        max(module.full_reads(at) for at, size in enumerate(sizes) if size == max(sizes)),
        program.memory_analysis().temp_size_in_bytes,
        module.round_trips(),
        module.branches(),
    )


def cases():
    """Each one's title, metric and inputs, and the launches and full reads that it may take."""
    three = metrix.create(["acc", metrix.TopKAccuracy(5), metrix.CrossEntropy(from_logits=True)])
    for shape, dtype in SCORES:
        inputs = {"labels": Shaped(shape[:1], "int32"), "preds": Shaped(shape, dtype)}
        yield f"top-1, top-5 and cross-entropy, {shape} {dtype}", three, inputs, 8, 1

    pair = dict.fromkeys(["labels", "preds"], Shaped((2**20,), "float32"))
    yield "MSE, 2^20 values", metrix.MSE(), pair, 4, 1
    yield "MAE, MSE, R2 and Pearson", metrix.create(["mae", "mse", "r2", "pearsonr"]), pair, 10, 2
    pooled = metrix.create(["mae", "mse", metrix.R2(pooled=True), "pearsonr"])
    for shape in [(300, 4000), (301, 4001)]:
        pair = dict.fromkeys(["labels", "preds"], Shaped(shape, "float32"))
        yield f"MAE, MSE, pooled R2 and Pearson, {shape}", pooled, pair, 10, 2

    mean, scalar = metrix.Mean(), {"labels": None, "preds": Shaped((), "float32")}
    yield "the mean of a scalar", mean, scalar, 2, None
    like_one = cost_of(mean.accumulate, mean.init(), scalar).launches + EXTRA_LAUNCHES
    names = [f"scalar_{number}" for number in range(20)]
    composite = metrix.create([metrix.Mean(name=name) for name in names])
    yield "twenty means in a composite", composite, scalar, like_one, None
    collection = metrix.Collection(**{name: metrix.Mean() for name in names})
    scalars = dict.fromkeys(names, scalar["preds"])
    yield "twenty scalars in a collection", collection, scalars, like_one, None


def main():
    rows, over = [], []
    for title, metric, inputs, launches, reads in cases():
        largest = max(x.size * x.dtype.itemsize for x in jax.tree.leaves(inputs))
        budget = Cost(launches, reads, max(largest - 1, NEGLIGIBLE_BYTES), 0, 0)
        cost = cost_of(metric.accumulate, metric.init(), inputs)
        rows.append([title])
        for field, found, most in zip(Cost._fields, cost, budget, strict=True):
            rows[-1].append("" if most is None else f"{found:,} / {most:,}")
            if most is not None and found > most:
                over.append(f"{title}: {found:,} {field.replace('_', ' ')}, at most {most:,}")
    header = ["", "launches", "full reads", "temporary bytes", "host round trips", "branches"]
    print_table(f"`accumulate` for an H100, JAX {jax.__version__}: found / budget", header, rows)
    if over:
        sys.exit("\nOver budget:\n" + "\n".join(over))


if __name__ == "__main__":
    main()
