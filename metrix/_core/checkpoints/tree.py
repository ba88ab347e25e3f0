"""The state dict: nothing but NumPy arrays in dicts, whose shapes don't depend on the data seen."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from metrix._core.checkpoints.contents import VERSION, CheckpointError, Contents, check_version

# Orbax restores into the shapes of a fresh metric's dict, so the header's length must hardly vary.
_HEADER_BLOCK = 2**14


def pack(contents: Contents) -> dict[str, Any]:
    header = json.dumps({"members": contents.header["members"]}).encode()
    padded = header.ljust(-(-len(header) // _HEADER_BLOCK) * _HEADER_BLOCK)
    return {
        "version": np.array(VERSION, np.int32),
        "header": np.frombuffer(padded, np.uint8).copy(),
        **{name: np.array(array) for name, array in contents.arrays.items()},
    }


def unpack(state: Any) -> Contents:
    if not (isinstance(state, Mapping) and {"version", "header"} <= state.keys()):
        raise CheckpointError("it has no version and header; pass what state_dict() gave")
    check_version(int(state["version"]))
    arrays = {name: np.array(array) for name, array in state.items()}
    return Contents(json.loads(arrays["header"].tobytes()), arrays)
