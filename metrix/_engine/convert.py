"""Turns whatever `update` is given into batches of NumPy or JAX arrays."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from metrix._engine import tensors
from metrix._util.processes import share_gpus_with_torch
from metrix._util.trees import is_array
from metrix._util.typing import AnyArray, ArrayLike, DType, HostArray
from metrix.inputs._linear_head import is_head

FIELDS = ("labels", "preds", "mask", "weight", "group", "cluster")


def as_batches(
    inputs: Sequence[ArrayLike], names: Sequence[str] = FIELDS, paired: Sequence[int] = (0, 1)
) -> tuple[list[list[AnyArray]], bool]:
    """The batches in some inputs, less the empty ones, and whether they came in lists.

    `paired` gives the positions of the labels and the predictions among the inputs. A PyTorch
    tensor on one of JAX's GPUs stays there, as a `DeviceTensor`.
    """
    share_gpus_with_torch()
    listed = pair_up(inputs, names, paired)
    batches = [list(map(_as_input, each, names)) for each in listed]
    has_rows = [
        b for b in batches if any(b[at] is not None and math.prod(b[at].shape) for at in paired)
    ]
    return has_rows, listed[0] is not inputs


def pair_up(
    inputs: Sequence[ArrayLike], names: Sequence[str] = FIELDS, paired: Sequence[int] = (0, 1)
) -> list[Sequence[ArrayLike]]:
    """The inputs for each position in lists of arrays. Without such lists, there is one batch."""
    count = max((len(inputs[at]) for at in paired if is_array_list(inputs[at])), default=0)
    if not count:
        return [inputs]
    entries = (_entries(each, name, count) for each, name in zip(inputs, names, strict=False))
    return list(zip(*entries, strict=True))


def is_array_list(value: ArrayLike) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return False
    return is_array(value[0]) and not isinstance(value[0], np.generic)


def _entries(given: ArrayLike, name: str, count: int) -> list[ArrayLike]:
    is_list = isinstance(given, list | tuple)
    if is_list and len(given) == count and (count > 1 or not np.isscalar(given[0])):
        return list(given)
    if given is None or np.isscalar(given) or (count == 1 and not is_array_list(given)):
        return [given] * count
    found = f"a list of {len(given)}" if is_list else "one array"
    raise ValueError(
        f"lists of arrays are paired by position, so {name} must be a list of {count} too, not "
        f"{found}; if the arrays are the rows of one batch, stack them"
    )


def as_array(value: ArrayLike, name: str) -> AnyArray:
    """A JAX array as it is, None as it is, and anything else as a NumPy array of real numbers."""
    if value is None:
        return None
    if not isinstance(value, jax.Array):
        value = _on_host(value, name)
    elif not isinstance(value, jax.core.Tracer) and value.is_deleted():
        raise ValueError(f"{name} has been deleted or donated; update the metric before that")
    return _real(value, name)


def by_example(given: ArrayLike) -> ArrayLike:
    """A list of texts, of lists of texts or of dicts as an array, from which rows can be picked.

    Anything else is returned as it is.
    """
    if not (isinstance(given, list | tuple) and given):
        return given
    if not all(isinstance(each, Mapping) for each in given):
        leaves = jax.tree.leaves(given, is_leaf=lambda x: x is None)
        is_text = [isinstance(leaf, str) for leaf in leaves]
        if not any(is_text) or any(getattr(leaf, "shape", ()) for leaf in leaves):
            return given
        # NumPy would turn a missing text into "nan", and refuses rows of different lengths.
        if all(is_text) and len({isinstance(each, str) or (len(each),) for each in given}) == 1:
            return np.asarray(given)
    return np.fromiter(given, object, len(given))


def holds_numbers(array: ArrayLike) -> bool:
    """False for an array of texts or of dicts. pandas gives numbers as objects too."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "OSTU"):
        return True
    entries = jax.tree.leaves(array.tolist(), is_leaf=lambda x: isinstance(x, Mapping))
    return not any(isinstance(each, str | bytes | Mapping) for each in entries)


def _as_input(value: ArrayLike, name: str) -> AnyArray:
    if is_head(value):
        (hidden, *weights), structure = jax.tree.flatten(value)
        hidden, *weights = (_as_input(x, name) for x in (hidden, *weights))
        hidden = hidden if isinstance(hidden, np.ndarray) else _on_device(hidden)
        return jax.tree.unflatten(structure, [hidden, *map(_on_device, weights)])
    tensor = tensors.in_place(value)
    return as_array(value, name) if tensor is None else _real(tensor, name)


def _on_device(array: AnyArray) -> AnyArray:
    if isinstance(array, tensors.DeviceTensor):
        return array.copy()
    return array if isinstance(array, jax.Array) else jax.device_put(array.copy())


def _real(array: AnyArray, name: str) -> AnyArray:
    if not _is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers; got an array of {array.dtype}")
    return array


def from_torch(leaf: object, name: str = "a model's input") -> AnyArray:
    """A PyTorch tensor as a NumPy array, and anything else as it is."""
    return as_array(leaf, name) if hasattr(leaf, "detach") else leaf


@functools.cache
def _is_real(dtype: DType) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool))


def _on_host(value: ArrayLike, name: str) -> HostArray:
    if tensors.is_tensor(value):
        return tensors.on_host(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass its .data, and mask=~array.mask")
    if is_head(value):
        raise TypeError(f"{name} is a LinearHead, which only compiled metrics of classes can read")
    if isinstance(value, Mapping):
        raise TypeError(f"{name} is a dict; pass one of its arrays, or call update_dict")
    try:
        array = np.asarray(value.todense() if hasattr(value, "todense") else value)
        if array.dtype == object:  # As pandas gives for nullable or mixed columns.
            array = np.asarray(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be made into one array: {error}") from None
    if array.dtype.kind not in "biufV":
        remedy = "classes by name, pass class_names="
        if name == "group":
            remedy = "groups by name, give PerGroup the names in place of their number"
        raise TypeError(
            f"{name} must hold real numbers that fit 64 bits, without missing values; got a "
            f"{type(value).__name__} of {array.dtype}. For {remedy}"
        )
    if array.dtype.itemsize > 8 and array.dtype.kind == "f":
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
