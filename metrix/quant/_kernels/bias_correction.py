"""Rounds a weight so that its errors cancel along the main directions of the layer's input.

Where an input's channels have large means, as after a ReLU, rounding to nearest shifts the outputs,
and pooling doesn't average that out (Nagel et al., 2019). Here later terms take up the shift of the
earlier ones, so the layer needs no bias. This is GPTQ for the Gram matrix `I + D^T D`, where the
few rows of D are the directions. It therefore needs no examples, and no large matrix.
"""

import numpy as np

from metrix._util.typing import HostArray
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.packed import PackedWeight, WeightGrid


def bias_corrected(
    matrices: HostArray,
    directions: HostArray,
    format: Format,
    block_size: int,
    grid: WeightGrid | None = None,
) -> PackedWeight:
    """Quantize `(groups, terms, channels)` for `directions` of `(count, groups or 1, terms)`."""
    matrices = np.asarray(matrices, np.float32)
    grid = grid or WeightGrid.spanning(matrices, format, block_size)
    scales = np.asarray(grid.scale)
    zero_points = np.zeros_like(scales) if grid.zero_point is None else grid.zero_point
    # The terms with small inputs come last, since they can take up what is left in finer steps.
    order = np.argsort(-np.square(directions).sum(axis=0), axis=1, kind="stable")
    columns = np.take_along_axis(directions, order[None], axis=2).T[..., None]
    later = np.cumsum((columns * columns.mT)[::-1], axis=0, dtype=np.float64)[::-1]
    shares = np.linalg.solve(np.eye(len(directions)) + later, columns).astype(np.float32)
    codes, groups = np.empty_like(matrices), np.arange(len(matrices))
    shifts = np.zeros((len(matrices), len(directions), matrices.shape[2]), np.float32)
    for terms, column, share in zip(order.T, columns, shares, strict=True):
        weights, blocks = matrices[groups, terms], (groups, terms // block_size)
        scale, zero_point = scales[blocks], zero_points[blocks]
        with np.errstate(over="ignore"):  # A block of zeros has a tiny scale.
            found = format.round((weights - (share * shifts).sum(axis=1)) / scale, zero_point)
        codes[groups, terms] = found
        shifts += column * ((found - zero_point) * scale - weights)[:, None]
    return PackedWeight.of(codes, grid, format, block_size)
