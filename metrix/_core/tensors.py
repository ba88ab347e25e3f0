"""PyTorch tensors as arrays, without importing PyTorch."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def on_host(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy(force=True))
    return np.asarray(tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16))
