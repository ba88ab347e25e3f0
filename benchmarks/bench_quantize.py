"""quantize and dequantize beside PyTorch's per-tensor kernels."""

import itertools
import math
import warnings

import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.harness import print_table, race
from metrix import quant

SHAPES = [(3, 512, 512), *itertools.product((1, 3, 8), (256, 1024), (256, 1024))]
TYPES = {"uint8": (torch.quint8, 120), "int8": (torch.qint8, -3), "int32": (torch.qint32, 5)}
SCALE = 0.0371
ARRAYS = 4


def rotating(function, arrays, calls):
    def run():
        for array in itertools.islice(itertools.cycle(arrays), calls):
            result = function(array)
        return result

    return run


def measure(shape, dtype):
    torch_type, zero = TYPES[dtype]
    rng = np.random.default_rng(0)
    host = [rng.standard_normal(shape, np.float32) for _ in range(ARRAYS)]
    calls = ARRAYS * max(1, min(50, 20_000_000 // math.prod(shape)))

    def ours(x):
        return quant.quantize(x, SCALE, zero, dtype=dtype).block_until_ready()

    def ours_back(q):
        return quant.dequantize(q, SCALE, zero).block_until_ready()

    def theirs(x):
        return torch.quantize_per_tensor(x, SCALE, zero, torch_type)

    arrays, tensors = list(map(jnp.asarray, host)), list(map(torch.tensor, host))
    timings = race(
        {
            "quantize": rotating(ours, arrays, calls),
            "torch quantize": rotating(theirs, tensors, calls),
            "dequantize": rotating(ours_back, list(map(ours, arrays)), calls),
            "torch dequantize": rotating(torch.dequantize, list(map(theirs, tensors)), calls),
        }
    )
    codes, their_codes, values, their_values = (each.result for each in timings.values())
    limits, exact = np.iinfo(dtype), np.rint(host[-1] / np.float32(SCALE)) + zero
    np.testing.assert_array_equal(codes, np.clip(exact, limits.min, limits.max))
    # PyTorch multiplies by the reciprocal, so a near-tie can land one code away.
    same = np.asarray(codes) == their_codes.int_repr().numpy()
    assert same.mean() > 0.9999
    np.testing.assert_allclose(np.asarray(values)[same], their_values.numpy()[same], atol=1e-6)

    return [each.seconds / calls * 1e6 for each in timings.values()]


def row(shape):
    cells = [shape]
    for way in zip(*(np.reshape(measure(shape, dtype), (2, 2)) for dtype in TYPES), strict=True):
        cells += [f"{mine:,.0f} ({peer / mine:.2f}x)" for mine, peer in way]
    return cells


def main():
    warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*")
    print_table(
        "Quantize and dequantize: microseconds per call, and speed against PyTorch's",
        ["shape", *(f"{way} {dtype}" for way in ("to", "from") for dtype in TYPES)],
        map(row, sorted(SHAPES, key=math.prod)),
    )


if __name__ == "__main__":
    main()
