"""Turns whatever `update` is given into batches of NumPy or JAX arrays."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from metrix.inputs._layout import Arrays

_NAMES = ("labels", "preds", "mask", "weight", "group")


def as_batches(*fields: Any) -> list[Arrays]:
    """The batches in labels, predictions, mask, weights and group ids, less the empty ones."""
    if fields[1] is None:
        raise TypeError("preds is None; a metric without labels is fed by update(None, values)")
    batches = [
        Arrays(*(as_array(value, name) for value, name in zip(each, _NAMES, strict=True)))
        for each in pair_up(*fields)
    ]
    return [batch for batch in batches if not _is_empty(batch)]


def pair_up(*fields: Any) -> list[tuple[Any, ...]]:
    """One tuple of fields for each position in lists of arrays; without such lists, just one."""
    lengths = {len(field) for field in fields[:2] if is_array_list(field)}
    if not lengths:
        return [fields]
    count = max(lengths)
    pairs = zip(fields, _NAMES, strict=True)
    return list(zip(*(_entries(field, name, count) for field, name in pairs), strict=True))


def is_array_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(_is_array, value[:1]))


def _entries(field: Any, name: str, count: int) -> list[Any]:
    is_list = isinstance(field, list | tuple)
    if is_list and len(field) == count and (count > 1 or not np.isscalar(field[0])):
        return list(field)
    if field is None or np.isscalar(field) or (count == 1 and not is_array_list(field)):
        return [field] * count
    found = f"a list of {len(field)}" if is_list else "one array"
    raise ValueError(
        f"lists of arrays are paired by position, so {name} must be a list of {count} too, not "
        f"{found}; if the arrays are the rows of one batch, stack them"
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _is_empty(batch: Arrays) -> bool:
    return all(array is None or array.size == 0 for array in batch[:2])


def as_array(value: Any, name: str) -> Any:
    """A JAX array as it is, None as it is, and anything else as a NumPy array of real numbers."""
    if value is None:
        return None
    if isinstance(value, jax.Array):
        if not isinstance(value, jax.core.Tracer) and value.is_deleted():
            raise ValueError(f"{name} has been deleted or donated; update the metric before that")
    else:
        value = _on_host(value, name)
    if not _is_real(value.dtype):
        raise TypeError(f"{name} must hold real numbers; got an array of {value.dtype}")
    return value


def from_torch(leaf: Any, name: str = "a model's input") -> Any:
    """A PyTorch tensor as a NumPy array, and anything else as it is."""
    return as_array(leaf, name) if hasattr(leaf, "detach") else leaf


@functools.cache
def _is_real(dtype: np.dtype[Any]) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool))


def _on_host(value: Any, name: str) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype != torch.bfloat16:
            return np.asarray(value.numpy(force=True))
        return np.asarray(value.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16))
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass its .data, and mask=~array.mask")
    if isinstance(value, dict):
        raise TypeError(f"{name} is a dict; pass one of its arrays, or call update_dict")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # As pandas gives for nullable or mixed columns.
            array = np.asarray(array.tolist())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be made into one array: {error}") from None
    if array.dtype.kind not in "biufV":
        raise TypeError(
            f"{name} must hold real numbers that fit 64 bits, without missing values; got a "
            f"{type(value).__name__} of {array.dtype}"
        )
    if array.dtype.itemsize > 8 and array.dtype.kind == "f":
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
