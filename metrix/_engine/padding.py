"""Pads a short batch so that it divides among devices."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from metrix._engine.convert import from_torch
from metrix._engine.placement import partitioned_by_compiler
from metrix._util import checks
from metrix._util.processes import share_gpus_with_torch
from metrix._util.trees import map_in_order
from metrix._util.typing import AnyArray

Tree = TypeVar("Tree")


def padded_size(size: int) -> int:
    """The next power of two, and at least 16. Few such sizes exist, and so few programs."""
    return max(16, 1 << (size - 1).bit_length())


def pad_batch(batch: Tree, multiple: int | None = None) -> tuple[Tree, NDArray[np.bool_]]:
    """Pad a batch to a multiple of rows, and give the `mask` that leaves the padding out.

    The padding repeats the last row, which any model can take.

    >>> (labels, scores), mask = pad_batch((np.arange(3), np.ones((3, 10))), 4)
    >>> labels.tolist(), scores.shape, mask.tolist()
    ([0, 1, 2, 2], (4, 10), [True, True, True, False])

    Args:
        batch: an array or a pytree of them, with rows along the first axis.
        multiple: by default, this process's device count. Pass the batch size to keep one shape.

    Returns:
        The padded batch, and a mask that is true for its real rows.

    Raises:
        ValueError: if the arrays differ in their number of rows.
    """
    share_gpus_with_torch()
    multiple = jax.local_device_count() if multiple is None else multiple
    checks.whole("multiple", multiple, least=1)
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)][:8]
        raise ValueError(f"a batch is made of arrays with one first axis; got the shapes {shapes}")
    ((rows,),) = sizes
    extra = -rows % multiple

    def pad(leaf: AnyArray) -> AnyArray:
        widths = [(0, extra)] + [(0, 0)] * (np.ndim(leaf) - 1)
        if not isinstance(leaf, jax.Array):
            return np.pad(from_torch(leaf, "a batch"), widths, mode="edge")
        return partitioned_by_compiler(lambda x: jnp.pad(x, widths, mode="edge"), leaf)

    return map_in_order(pad, batch) if extra else batch, np.arange(rows + extra) < rows
