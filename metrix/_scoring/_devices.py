"""Spreads a batch's rows over devices."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._engine.convert import from_torch
from metrix._engine.padding import pad_batch
from metrix._scoring._batch import Batch, num_rows, take_rows
from metrix._util.trees import is_array, map_in_order
from metrix.inputs._layout import narrowed

Devices: TypeAlias = int | Sequence[Any]


def mesh_of(devices: Devices) -> Mesh:
    """A mesh of these devices, or of this many of the local ones."""
    local = jax.local_devices()
    if isinstance(devices, int) and not isinstance(devices, bool) and 0 < devices <= len(local):
        devices = local[:devices]
    if not (
        isinstance(devices, Sequence | np.ndarray)
        and all(isinstance(each, jax.Device) for each in devices)
        and 0 < len(devices) == len(set(devices))
    ):
        raise ValueError(
            "devices must be a list of distinct devices, such as jax.local_devices(), or a number "
            f"from 1 to {len(local)}; got {devices!r}"
        )
    return Mesh(np.array(devices), ("rows",))


def spread(batch: Batch, mesh: Mesh) -> Batch:
    """The batch with its inputs split by rows, after masked rows have evened out the shares."""
    batch = _padded(batch, mesh.size)
    rows = num_rows(batch)

    def place(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        split = PartitionSpec("rows") if leaf.shape[:1] == (rows,) else PartitionSpec()
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(from_torch(leaf))
        return jax.device_put(array, NamedSharding(mesh, split))

    def on_host(leaf: Any) -> Any:  # A label on one device could not meet outputs on several.
        return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf

    rest = map_in_order(on_host, vars(dataclasses.replace(batch, inputs=None)))
    return Batch(**{**rest, "inputs": map_in_order(place, batch.inputs)})


def _padded(batch: Batch, multiple: int) -> Batch:
    """`pad_batch` for a batch that may have a mask already, and arrays that its rows share."""
    rows, is_real = pad_batch(np.arange(num_rows(batch)), multiple)
    if is_real.all():
        return batch
    batch = take_rows(batch, rows)
    return dataclasses.replace(batch, mask=narrowed(batch.mask, is_real, np))
