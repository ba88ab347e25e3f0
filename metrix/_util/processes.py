"""This process's place in a distributed job: its rank, and the GPU that is its own."""

import os
import sys
from types import ModuleType

import jax

# Whoever has set one of these has chosen how much JAX reserves.
_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


def torch_distributed() -> ModuleType | None:
    """`torch.distributed`, if its process group exists. PyTorch is never imported for this."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def is_first_process() -> bool:
    """Whether this is process 0 under both `jax.distributed` and `torch.distributed`."""
    return process_index() == 0


def process_index() -> int:
    share_gpus_with_torch()
    return max(_torch_rank()[0], int(jax.process_index()))


def jax_process_count() -> int:
    share_gpus_with_torch()
    return int(jax.process_count())


def share_gpus_with_torch() -> None:
    """Call this before anything that may start JAX, which reads these settings only as it starts.

    Left alone, JAX would reserve three quarters of the first GPU, and do so in every rank.
    """
    torch = sys.modules.get("torch")
    if torch is None or jax.distributed.is_initialized():
        return
    is_in_use = torch.cuda.is_initialized()
    if not (is_in_use or torch.backends.cuda.is_built()):
        return
    if not any(name in os.environ for name in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    rank, count = _torch_rank()
    option = f"jax_{'rocm' if torch.version.hip else 'cuda'}_visible_devices"
    if count > 1 and jax.config.values[option] == "all":
        # PyTorch's current GPU is 0 until it is set, so then the rank tells which one is meant.
        current = torch.cuda.current_device() if is_in_use else 0
        by_rank = int(os.environ.get("LOCAL_RANK", rank)) % max(torch.cuda.device_count(), 1)
        jax.config.update(option, str(current or by_rank))


def _torch_rank() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if distributed := torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    # torchrun sets these, so they hold before the process group exists and after it ends.
    if "WORLD_SIZE" in os.environ:
        return int(os.environ.get("RANK", "0")), int(os.environ["WORLD_SIZE"])
    return 0, 1
