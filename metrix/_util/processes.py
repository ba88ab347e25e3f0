"""Tells the first process of a distributed job from the others."""

import os
import sys
from types import ModuleType

import jax


def torch_distributed() -> ModuleType | None:
    """`torch.distributed`, if its process group exists. PyTorch is never imported for this."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def is_first_process() -> bool:
    """Whether this is process 0 under both `jax.distributed` and `torch.distributed`."""
    if distributed := torch_distributed():
        rank = distributed.get_rank()
    else:  # torchrun sets these, so they hold before the process group exists and after it ends.
        rank = int(os.environ.get("RANK", "0")) if "WORLD_SIZE" in os.environ else 0
    return bool(rank <= 0 and jax.process_index() == 0)
