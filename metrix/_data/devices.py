"""Splits a batch's rows over several devices."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._data.batch import Batch, even_rows, num_rows, with_host_labels
from metrix._engine.convert import from_torch
from metrix._util.trees import is_array, map_in_order
from metrix._util.typing import ArrayLike

Devices: TypeAlias = int | Sequence[jax.Device]


def mesh_of(devices: Devices | None, is_jax: bool) -> Mesh | None:
    """A mesh of these devices, or of this many of the local ones, for a model that `is_jax`."""
    if devices is None:
        return None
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
    if not is_jax:
        raise ValueError(
            "devices= is for JAX models; a PyTorch module runs where its weights lie, and an "
            "ONNX file where provider= says"
        )
    return Mesh(np.array(devices), ("rows",))


def spread(batch: Batch, mesh: Mesh | None, *, pad: bool = True) -> Batch:
    """The batch with its inputs split by rows, after masked rows have evened out the shares.

    Without `pad`, a batch that doesn't divide goes whole to every device.
    """
    if mesh is None:
        return batch
    if pad and num_rows(batch) % mesh.size:
        batch = even_rows(batch, np.arange(num_rows(batch)), mesh.size)
    rows = num_rows(batch)

    def place(leaf: ArrayLike) -> ArrayLike:
        if not is_array(leaf):
            return leaf
        divides = leaf.shape[:1] == (rows,) and rows % mesh.size == 0
        split = PartitionSpec("rows") if divides else PartitionSpec()
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(from_torch(leaf))
        return jax.device_put(array, NamedSharding(mesh, split))

    # Labels go to the host, because an array on one device can't meet outputs on several.
    return dataclasses.replace(with_host_labels(batch), inputs=map_in_order(place, batch.inputs))
