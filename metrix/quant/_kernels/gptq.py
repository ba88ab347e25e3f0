"""GPTQ (Frantar et al., 2023): rounds a weight so that the layer's outputs change least.

Terms are rounded in turn, and each first takes up the errors of those before it, as far as the
inputs are correlated. This is the equivalent form of Chee et al. (2023), which inverts no matrix.

Version 1 is the paper's, and the plans that were made with it still name it. Version 2 does better
on examples unlike those that it saw. It damps more, clips each block of 4-bit weights where that
pays, and takes the rows of a linear layer's input at `unit_length`.
"""

import jax.numpy as jnp
import numpy as np

from metrix._util.arrays import namespace
from metrix._util.typing import HostArray
from metrix.quant._kernels.formats import Format, Values
from metrix.quant._kernels.integer import SMALLEST_SCALE
from metrix.quant._kernels.packed import PackedWeight, WeightGrid

LATEST_VERSION = 2
# For each version, the share of the mean diagonal that is added to the diagonal.
_DAMPING = {1: 0.01, 2: 0.1}
_SCALE_FACTORS = (1.05, 1, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6)
_BATCH = 32  # The errors of earlier batches of terms reach a batch through one matrix product.


def gptq(
    matrices: HostArray,
    gram: HostArray,
    format: Format,
    block_size: int,
    grid: WeightGrid | None = None,
    version: int = LATEST_VERSION,
) -> PackedWeight:
    """Quantize `(groups, terms, channels)` for inputs X whose `gram` matrices are X^T X.

    There is one of those for each group, or one for all. If they overflowed, it rounds to nearest.
    """
    if not np.isfinite(gram).all():
        return PackedWeight.nearest(matrices, format, block_size, grid)
    matrices = np.asarray(matrices, np.float32)
    # The grid is fixed beforehand, so that the terms can be taken in any order.
    grid = grid or WeightGrid.spanning(matrices, format, block_size)
    if version > 1 and format.bits < 8:
        diagonal = np.diagonal(gram, axis1=1, axis2=2)
        importance = diagonal / np.maximum(diagonal.mean(axis=1, keepdims=True), SMALLEST_SCALE)
        grid = _clipped(grid, matrices, importance + _DAMPING[version], format, block_size)
    zero_points = np.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point
    codes, errors = np.empty(matrices.shape, np.float32), np.empty(matrices.shape[1:], np.float32)
    orders = [_feedback(each, _DAMPING[version]) for each in gram]
    for group, weight in enumerate(matrices):
        order, feedback = orders[group % len(orders)]
        for start in range(0, len(order), _BATCH):
            terms = order[start : start + _BATCH]
            originals = weight[terms]
            targets = originals + feedback[start : start + _BATCH, :start] @ errors[:start]
            for at, term in enumerate(terms, start):
                target = targets[at - start] + feedback[at, start:at] @ errors[start:at]
                block = group, term // block_size
                scale, zero_point = grid.scale[block], zero_points[block]
                with np.errstate(over="ignore"):  # A block of zeros has a tiny scale.
                    codes[group, term] = format.round(target / scale, zero_point)
                errors[at] = originals[at - start] - (codes[group, term] - zero_point) * scale
    return PackedWeight.of(codes, grid, format, block_size)


def unit_length(rows: Values) -> Values:
    """`(groups, rows, terms)` with each row scaled to length 1, unless it is all zeros.

    A language model has a few tokens whose inputs are huge, and they would drown out the others.
    """
    xp = namespace(rows)
    rows = rows / xp.maximum(abs(rows).max(axis=(0, 2), keepdims=True), SMALLEST_SCALE)
    scaled: Values = rows / xp.sqrt(xp.maximum(xp.square(rows).sum(axis=(0, 2), keepdims=True), 1))
    return scaled


def _clipped(
    grid: WeightGrid, matrices: HostArray, importance: HostArray, format: Format, block_size: int
) -> WeightGrid:
    """The grid whose scales give each block the least squared error, weighed by `importance`.

    The scales are exact in bfloat16, so that a file can hold them in half the space.
    """
    scales = np.empty(grid.scale.shape, np.float32)
    for block, start in enumerate(range(0, matrices.shape[1], block_size)):
        terms = np.s_[:, start : start + block_size]
        spanning = np.asarray(grid.scale[:, block, None])
        zero_point = 0 if grid.zero_point is None else grid.zero_point[:, block, None]
        sizes = np.maximum(np.multiply.outer(_SCALE_FACTORS, abs(spanning)), SMALLEST_SCALE)
        tried = np.copysign(sizes, spanning).astype(jnp.bfloat16).astype(np.float32)
        # Errors are in steps of the spanning scale, so that their squares can't overflow.
        steps, factors = np.ascontiguousarray(matrices[terms] / spanning), tried / spanning
        errors = (format.round(steps / factors, zero_point) - zero_point) * factors - steps
        best = np.argmin(importance[terms][:, None] @ np.square(errors), axis=0)
        scales[:, block] = np.take_along_axis(tried, best[None], axis=0)[0, :, 0]
    return WeightGrid(scales, grid.zero_point)


def _feedback(gram: HostArray, damping: float) -> tuple[HostArray, HostArray]:
    """The order of the terms, largest input first, and how much of each error each takes up."""
    order = np.argsort(-np.diag(gram), kind="stable")
    # The factor of the reversed matrix is upper triangular once it is reversed again.
    backwards = gram[np.ix_(order[::-1], order[::-1])].astype(np.float64)
    backwards[np.diag_indices(len(order))] += damping * np.diag(backwards).mean() or 1
    upper = np.linalg.cholesky(backwards)[::-1, ::-1]
    return order, np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
