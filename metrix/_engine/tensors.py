"""Lets JAX read PyTorch's tensors where they lie on a GPU, by DLPack, without a copy or a wait.

The caller may overwrite a tensor once `update` returns. So PyTorch's stream is made to wait for the
program that reads it, which the host need not do.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metrix._engine.host_memory import ALIGNMENT
from metrix._engine.placement import Placement
from metrix._kernels import wide
from metrix._util.typing import AnyArray, ArrayLike, DType, HostArray

# PyTorch is never imported here, so its types have only names.
Tensor: TypeAlias = Any
TorchDevice: TypeAlias = Any

# JAX's name for each kind of PyTorch device whose tensors are read in place.
_PLATFORMS = {"cuda": "gpu"}


class DeviceTensor:
    """A tensor on a device that JAX has too, with as much of an array as choosing a route needs."""

    def __init__(self, tensor: Tensor, placement: Placement) -> None:
        self._tensor = _dense(tensor)
        self.shape, self.size = tuple(tensor.shape), tensor.numel()
        self.dtype, self.sharding = _numpy_type(self._tensor), placement.sharding

    def lend(self, dtype: DType | None = None) -> wide.Numbers:
        """Its memory as JAX's, never narrowed but to `dtype`. Follow its use by `give_back`."""
        torch, tensor = sys.modules["torch"], self._tensor
        dtype = self.dtype if dtype is None else dtype
        tensor = tensor.to(getattr(torch, dtype.name)).resolve_neg()
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        is_wide = dtype.itemsize == 8 and not jax.enable_x64.value
        if is_wide:
            flat = tensor.as_strided((self.size,), (1,))
            tensor = flat.view(torch.uint32).reshape(*self.shape, 2)
        # PyTorch exports only from its current GPU.
        with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
            array = jnp.from_dlpack(tensor)
        return wide.WordPairs(array, dtype) if is_wide else array

    def copy(self) -> jax.Array:
        """A JAX array of its own on the same device, in the type that JAX would give it."""
        lent = self.lend(jax.dtypes.canonicalize_dtype(self.dtype))
        own = jnp.copy(lent)  # type: ignore[arg-type]
        give_back([self], own)
        return own


def in_place(value: ArrayLike) -> DeviceTensor | None:
    """`value` as a `DeviceTensor`, if it is a tensor that JAX can read where it lies."""
    if is_tensor(value) and (placement := _placement(value.device)):
        return DeviceTensor(value, placement)
    return None


def give_back(inputs: Sequence[AnyArray], result: jax.Array) -> None:
    """Keep PyTorch from changing or reusing the lent inputs' memory until `result` is computed."""
    places = {x.sharding for x in inputs if isinstance(x, DeviceTensor)}
    if not places or isinstance(result, jax.core.Tracer):
        return
    if places == {result.sharding}:
        # DLPack has the stream that takes an array wait for it.
        sys.modules["torch"].from_dlpack(result)
    else:
        result.block_until_ready()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(inputs: Sequence[ArrayLike]) -> list[ArrayLike] | None:
    """The inputs with NumPy's arrays for the tensors on a CPU, or None if there are none."""
    torch, arrays = sys.modules.get("torch"), None
    for place, x in enumerate(inputs if torch and "cpu" not in _PLATFORMS else ()):
        if type(x) is torch.Tensor and x.is_cpu:  # type: ignore[union-attr]
            arrays = arrays or list(inputs)
            arrays[place] = on_host(x)
    return arrays


def on_host(tensor: Tensor) -> HostArray:
    torch, tensor = sys.modules["torch"], _dense(tensor)
    if tensor.is_floating_point() and tensor.itemsize < 4:
        bits = tensor.view({1: torch.int8, 2: torch.int16}[tensor.itemsize]).numpy(force=True)
        return np.asarray(bits.view(_numpy_type(tensor)))
    return np.asarray(tensor.numpy(force=True))


def _dense(tensor: Tensor) -> Tensor:
    """A tensor's plain values, without gradients."""
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        raise TypeError(
            "a DTensor lies in several processes, and a metric holds the rows of one; pass its "
            ".to_local() if only its rows are split, or else its .full_tensor(). Then give "
            "metrix.sync the group of the ranks that passed different rows"
        )
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _numpy_type(tensor: Tensor) -> DType:
    """NumPy itself lacks bfloat16 and the 8-bit floats, which JAX adds under PyTorch's names."""
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def _placement(device: TorchDevice) -> Placement | None:
    platform = _PLATFORMS.get(device.type)
    for own in jax.local_devices() if platform else ():
        if (own.platform, own.local_hardware_id or 0) == (platform, device.index or 0):
            return Placement.on(own)
    return None
