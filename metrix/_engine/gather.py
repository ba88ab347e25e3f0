"""Exchanges messages among the processes of `jax.distributed` or `torch.distributed`."""

import os
from typing import Any, TypeAlias

import numpy as np

from metrix._engine.placement import call
from metrix._util.processes import jax_process_count, torch_distributed

# PyTorch is never imported here, so its type has only a name. None stands for all processes.
ProcessGroup: TypeAlias = Any


def are_connected() -> bool:
    """Whether this process has others to exchange messages with."""
    return bool(torch_distributed()) or jax_process_count() > 1


def all_gather(message: bytes, group: ProcessGroup = None) -> list[bytes]:
    """Every process's message, in the order of their ranks."""
    distributed = torch_distributed()
    if group is not None and not (distributed and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(
            "expected a process group of torch.distributed that this process belongs to, as from "
            f'new_group() or mesh.get_group("dp"); got {group!r}'
        )
    if distributed and (group is not None or distributed.get_world_size() > jax_process_count()):
        messages = [b""] * distributed.get_world_size(group)
        distributed.all_gather_object(messages, message, group)
        return messages
    if jax_process_count() > 1:
        from jax.experimental.multihost_utils import process_allgather

        lengths = call(process_allgather, np.array(len(message), np.uint32)).tolist()
        # Padding to a power of two keeps the number of compiled programs small.
        padded = np.frombuffer(message.ljust(1 << max(lengths).bit_length()), np.uint8)
        rows = call(process_allgather, padded)
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(
            f"this is one of {os.environ['WORLD_SIZE']} processes (WORLD_SIZE), but they are not "
            "connected; call sync after torch.distributed.init_process_group() and before "
            "destroy_process_group(), or after jax.distributed.initialize()"
        )
    return [message]
