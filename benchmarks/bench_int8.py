"""Real models in INT8: speed, size, accuracy, and the memory that calibration takes.

The SST-2 table needs the development set, named by the environment variable SST2, and the
Fashion-MNIST table Debian's dataset-fashion-mnist package or a folder named by FASHION_MNIST.
"""

import argparse
import math
import multiprocessing
import os
import time
from pathlib import Path

import jax
import numpy as np
import skimage

import metrix
from benchmarks.harness import print_table, race
from examples import distilbert_sst2, fashion_mnist, resnet18
from metrix import quant
from metrix.quant._kernels.integer_dot import multiply

METHODS = ("minmax", "percentile", "entropy", "mse")
PHOTOGRAPHS = [
    Path(skimage.data_dir, name)
    for name in (
        *("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png"),
        *("hubble_deep_field.jpg", "motorcycle_left.png", "rocket.jpg"),
    )
]
PAIRED = ["lost", "won", "95% interval, points", "same answers", "SNR"]


def crops(count, seed):
    return resnet18.random_crops(PHOTOGRAPHS, count, seed=seed)


def speed_row(name, model, int8, inputs):
    # The weights are arguments, as they are to the quantized model.
    fp32, (params,) = jax.jit(model.func), model.args
    inputs = jax.device_put(inputs)
    contenders = {
        "fp32": lambda: np.asarray(fp32(params, inputs)),
        "int8": lambda: np.asarray(int8(inputs)),
    }
    before, after = race(contenders, rounds=5).values()
    assert np.linalg.norm(after.result - before.result) < 0.3 * np.linalg.norm(before.result)

    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    layers = int8.plan._recipe.model.layers
    in_int8 = [each for each in layers if int8.precisions[each.name] == "int8"]
    replaced = sum(4 * math.prod(layer.shape) for layer in in_int8)
    return [
        name,
        *(f"{len(inputs) / each.seconds:.1f}" for each in (before, after)),
        f"{before.seconds / after.seconds:.2f}x",
        f"{replaced / (int8.weight_bytes() - (whole - replaced)):.2f}x",
        f"{whole / int8.weight_bytes():.2f}x",
    ]


def product_speed():
    """What the processor and XLA allow a model that is all matrix products."""
    rng = np.random.default_rng(0)
    rows, weight = (rng.integers(-9, 9, (1, *shape)) for shape in [(1024, 768), (768, 3072)])
    floats = jax.device_put((np.float32(rows[0]), np.float32(weight[0])))
    codes = jax.device_put((np.int8(rows), np.int8(weight), np.int32(weight.sum(axis=1))))
    in_int8 = jax.jit(multiply)
    contenders = {
        "fp32": lambda: jax.numpy.matmul(*floats).block_until_ready(),
        "int8": lambda: in_int8(*codes).block_until_ready(),
    }
    before, after = race(contenders, rounds=9).values()
    np.testing.assert_array_equal(after.result[0], before.result)
    return before.seconds / after.seconds


def speed():
    def rows():
        model = resnet18.load_model()
        int8 = quant.quantize_model(model, quant.collect_statistics(model, crops(32, seed=0)))
        yield speed_row("ResNet-18", model, int8, next(crops(32, seed=1)))
        model = distilbert_sst2.load_model()
        ids = np.random.default_rng(0).integers(1000, 20000, (32, 32), np.int32)
        int8 = quant.quantize_model(model, method="dynamic")
        yield speed_row("DistilBERT, 32 tokens, dynamic", model, int8, ids)

    print(f"\nOne bare matrix product is {product_speed():.2f}x as fast in int8 as in float32.")

    print_table(
        "INT8 against FP32 in JAX, batch 32, examples per second",
        ["model", "FP32", "INT8", "speed", "quantized weights smaller", "all weights smaller"],
        rows(),
    )


def paired(report):
    accuracy = report.metrics["accuracy"]
    return [
        *(round(value * report.num_examples) for value in (accuracy.baseline, accuracy.candidate)),
        accuracy.lost,
        accuracy.won,
        "{:+.2f} to {:+.2f}".format(*(100 * end for end in accuracy.interval)),
        f"{report.agreement:.2%}",
        f"{report.snr_db:.1f} dB",
    ]


def sst2():
    if "SST2" not in os.environ:
        print("\nSST-2 is skipped: set SST2 to the path of its development set.")
        return
    model = distilbert_sst2.load_model()
    examples = distilbert_sst2.read_examples(os.environ["SST2"])
    stats = quant.collect_statistics(model, distilbert_sst2.in_batches(examples[:256]))

    batches, fp32 = distilbert_sst2.in_batches(examples), jax.jit(model.func)
    answers = {batch.inputs.tobytes(): fp32(*model.args, batch.inputs) for batch in batches}

    def row(method, ignore=()):
        given = None if method == "dynamic" else stats
        int8 = quant.quantize_model(model, given, method=method, ignore=ignore)
        report = metrix.compare(lambda ids: answers[ids.tobytes()], int8, batches)
        precisions = list(int8.precisions.values())
        title = f"{method}, with `{ignore}` in float" if ignore else method
        return [title, f"{precisions.count('int8')} of {len(precisions)}", *paired(report)]

    print_table(
        f"DistilBERT on SST-2, right of {len(examples)}",
        ["ranges", "layers in int8", "FP32", "INT8", *PAIRED],
        [*map(row, ("dynamic", *METHODS)), row("percentile", ignore="*.ffn.lin2")],
    )


def fashion():
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        print(f"\nFashion-MNIST is skipped: there is no {folder}.")
        return
    print_table(
        "A CNN on Fashion-MNIST, right of 10,000",
        ["ranges", "FP32", "INT8", *PAIRED],
        ([method, *paired(report)] for method, report in fashion_mnist.compare_methods(folder)),
    )


def calibrate(pictures):
    model, start = resnet18.load_model(), time.perf_counter()
    stats = quant.collect_statistics(model, crops(pictures, seed=0))
    seconds = time.perf_counter() - start
    # Unlike getrusage, this peak does not start from the parent's.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return [f"{stats.num_examples:,}", f"{int(peak) * 1024 / 1e6:.0f}", f"{seconds:.0f}"]


def memory():
    if not Path("/proc/self/status").exists():
        print("\nMemory is skipped: it is read from Linux's /proc.")
        return
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print_table(
            "Calibrating ResNet-18, batch 32, each in a process of its own",
            ["pictures", "peak resident MB", "seconds"],
            pool.imap(calibrate, (256, 2560)),
        )


def main():
    tables = {table.__name__: table for table in (speed, sst2, fashion, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    for table in [tables[only]] if only else tables.values():
        table()


if __name__ == "__main__":
    main()
