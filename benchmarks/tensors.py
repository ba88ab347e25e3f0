"""Puts PyTorch's contenders on the kind of device that JAX uses."""

import jax

ON_GPU = jax.default_backend() == "gpu"
TORCH_DEVICE = "cuda" if ON_GPU else "cpu"


def as_tensors(batches):
    import torch

    return [tuple(torch.from_numpy(x).to(TORCH_DEVICE) for x in batch) for batch in batches]
