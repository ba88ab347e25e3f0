"""Picks the part of a model's outputs that is judged."""

from collections.abc import Mapping

import numpy as np

from metrix._engine.convert import as_array, by_example, from_torch
from metrix._util.trees import is_array
from metrix._util.typing import ArrayLike, HostArray, PyTree
from metrix.inputs._layout import fits_rows, squeezed


def main_output(outputs: PyTree) -> ArrayLike:
    """Of several outputs, the one named "logits", or else the first."""
    if isinstance(outputs, Mapping) and outputs:
        return main_output(outputs["logits" if "logits" in outputs else next(iter(outputs))])
    if hasattr(outputs, "logits"):
        return main_output(outputs.logits)
    if isinstance(outputs, tuple) and outputs and not isinstance(outputs[0], str):
        return main_output(outputs[0])
    if isinstance(outputs, list) and outputs and len(getattr(outputs[0], "shape", ())):
        return outputs[0]
    outputs = by_example(outputs)
    if outputs is None or isinstance(outputs, Mapping | tuple):
        raise TypeError(f"the model returned {outputs!r}; it must return its outputs for the batch")
    return outputs if hasattr(outputs, "shape") else as_array(outputs, "the model's output")


def on_host(array: ArrayLike, *, copy: bool | None = True) -> HostArray:
    """A NumPy copy, since a model or a loader may use its own buffer again. None avoids one."""
    own = np.array(by_example(from_torch(array, "a model's output")), copy=copy)
    for at, entry in np.ndenumerate(own) if copy and own.dtype == object else ():
        if isinstance(entry, Mapping):
            own[at] = {key: on_host(x) if is_array(x) else x for key, x in entry.items()}
    return own


def kept_positions(outputs: HostArray, mask: ArrayLike, *, own_axes: int = 1) -> HostArray:
    """The entries of `outputs` that `mask` keeps. It never covers their last `own_axes` axes.

    The mask was made for the labels, so outputs that it doesn't fit are kept whole.
    """
    if mask is None or not outputs.ndim:
        return outputs
    keep = np.asarray(as_array(mask, "mask"), bool)
    keep = keep.reshape(squeezed(keep.shape) or (1,))
    for depth in range(min(keep.ndim, max(outputs.ndim - own_axes, 1)), 0, -1):
        leading = outputs.shape[:depth]
        if fits_rows(keep.shape[:depth], leading):
            rows = keep.any(axis=tuple(range(depth, keep.ndim)))
            return outputs[np.broadcast_to(rows, leading)]
    # The outputs may be flattened, with the tokens of one example after those of another.
    return outputs[keep.ravel()] if keep.size == len(outputs) else outputs
