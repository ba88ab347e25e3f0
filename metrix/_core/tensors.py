"""PyTorch tensors as arrays, without importing PyTorch."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

_GPU_ALIGNMENT = 16


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def on_host(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy(force=True))
    return np.asarray(tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16))


def lend(value: Any) -> Any:
    """A tensor on one of JAX's GPUs as a JAX array in the same memory; anything else as it is.

    That leaves out 64-bit tensors, which JAX would narrow.
    """
    if not (is_tensor(value) and value.is_cuda and value.element_size() < 8 and value.numel()):
        return value
    if jax.default_backend() != "gpu" or value.device.index not in _gpus():
        return value
    tensor = value.detach().contiguous()
    # DLPack makes JAX's stream wait for the current device's, which must be the tensor's own.
    with sys.modules["torch"].cuda.device(tensor.device):
        return jnp.from_dlpack(tensor.clone() if tensor.data_ptr() % _GPU_ALIGNMENT else tensor)


def _gpus() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices()]
