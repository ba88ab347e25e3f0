"""The state dict: nothing but NumPy arrays in dicts, whose shapes don't depend on the rows seen."""

import hashlib
import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from metrix._core.checkpoints.contents import VERSION, CheckpointError, Contents, check_version

# Orbax restores into the shapes of a fresh metric's dict, so the header's length must hardly vary.
_HEADER_BLOCK = 2**14


def pack(contents: Contents) -> dict[str, Any]:
    members, arrays = contents.header["members"], contents.arrays
    header = json.dumps({"members": members, "sha256": _checksum(members, arrays)}).encode()
    padded = header.ljust(-(-len(header) // _HEADER_BLOCK) * _HEADER_BLOCK)
    return {
        "version": np.array(VERSION, np.int32),
        "header": np.frombuffer(padded, np.uint8).copy(),
        **{name: np.array(array) for name, array in arrays.items()},
    }


def unpack(state: Any) -> Contents:
    if not (isinstance(state, Mapping) and {"version", "header"} <= state.keys()):
        raise CheckpointError("it has no version and header; pass what state_dict() gave")
    arrays = {name: np.array(array) for name, array in state.items()}
    check_version(operator.index(arrays.pop("version")))
    header = json.loads(arrays.pop("header").tobytes())
    if header["sha256"] != _checksum(header["members"], arrays):
        raise CheckpointError(
            "its checksum is wrong, so an entry has been changed, added or dropped; pass what "
            "state_dict() gave"
        )
    return Contents(header, arrays)


def _checksum(members: Any, arrays: Mapping[str, Any]) -> str:
    checksum = hashlib.sha256(json.dumps(members).encode())
    for name in sorted(arrays):
        checksum.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<")).tobytes())
    return checksum.hexdigest()
