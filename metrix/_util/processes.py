"""Tells the first process of a distributed job from the others."""

import os
import sys

import jax


def is_first_process() -> bool:
    """Whether this is process 0 under both `jax.distributed` and `torch.distributed`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
    else:  # torchrun sets these, so they hold before the process group exists and after it ends.
        rank = int(os.environ.get("RANK", "0")) if "WORLD_SIZE" in os.environ else 0
    return bool(rank <= 0 and jax.process_index() == 0)
