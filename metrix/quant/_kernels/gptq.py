"""GPTQ (Frantar et al., 2023): rounds a weight so that the layer's outputs change least.

Terms are rounded in turn, and each first takes up the errors of those before it, as far as the
inputs are correlated. This is the equivalent form of Chee et al. (2023), which inverts no matrix.
"""

import numpy as np

from metrix._util.typing import HostArray
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.packed import PackedWeight, WeightGrid

_DAMPING = 0.01  # The share of the mean diagonal that is added to the diagonal, as in the paper.
_BATCH = 32  # The errors of earlier batches of terms reach a batch through one matrix product.


def gptq(
    matrices: HostArray,
    gram: HostArray,
    format: Format,
    block_size: int,
    grid: WeightGrid | None = None,
) -> PackedWeight:
    """Quantize `(groups, terms, channels)` for inputs X whose `gram` matrices are X^T X.

    There is one of those for each group, or one for all.
    """
    matrices = np.asarray(matrices, np.float32)
    # The grid is fixed beforehand, so that the terms can be taken in any order.
    grid = grid or WeightGrid.spanning(matrices, format, block_size)
    zero_points = np.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point
    codes, errors = np.empty(matrices.shape, np.float32), np.empty(matrices.shape[1:], np.float32)
    plans = [_feedback(each) for each in gram]
    for group, weight in enumerate(matrices):
        order, feedback = plans[group % len(plans)]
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


def _feedback(gram: HostArray) -> tuple[HostArray, HostArray]:
    """The order of the terms, largest input first, and how much of each error each takes up."""
    order = np.argsort(-np.diag(gram), kind="stable")
    # The factor of the reversed matrix is upper triangular once it is reversed again.
    backwards = gram[np.ix_(order[::-1], order[::-1])].astype(np.float64)
    backwards[np.diag_indices(len(order))] += _DAMPING * np.diag(backwards).mean() or 1
    upper = np.linalg.cholesky(backwards)[::-1, ::-1]
    return order, np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
