"""The state dict: nothing but NumPy arrays in a dict.

Their shapes don't depend on the rows seen, unless a metric keeps its rows.
"""

import hashlib
import json
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from metrix._core.checkpoints import contents
from metrix._core.checkpoints.contents import (
    VERSION,
    CheckpointError,
    Contents,
    Holder,
    Json,
    NamedArrays,
    check_version,
)

# Orbax restores into the shapes of a fresh metric's dict, so the header's length must hardly vary.
_HEADER_BLOCK = 2**14


def as_state_dict(holders: Sequence[Holder]) -> NamedArrays:
    captured = contents.capture(holders, keep_empty=True)
    members, arrays = captured.header["members"], captured.arrays
    header = json.dumps({"members": members, "sha256": _checksum(members, arrays)}).encode()
    padded = header.ljust(-(-len(header) // _HEADER_BLOCK) * _HEADER_BLOCK)
    return {
        "version": np.array(VERSION, np.int32),
        "header": np.frombuffer(padded, np.uint8).copy(),
        **{name: np.array(array) for name, array in arrays.items()},
    }


def restore_state_dict(holders: Sequence[Holder], state: object) -> None:
    with contents.errors_of("cannot load this state dict"):
        contents.restore(holders, _unpack(state))


def _unpack(state: object) -> Contents:
    if not (isinstance(state, Mapping) and {"version", "header"} <= state.keys()):
        raise CheckpointError("it has no version and header; pass what state_dict() gave")
    arrays = {name: np.array(array) for name, array in state.items()}
    check_version(version := operator.index(arrays.pop("version")))
    header = json.loads(arrays.pop("header").tobytes())
    if header["sha256"] != _checksum(header["members"], arrays):
        raise CheckpointError(
            "its checksum is wrong, so an entry has been changed, added or dropped; pass what "
            "state_dict() gave"
        )
    return Contents(header, arrays, version)


def _checksum(members: list[Json], arrays: NamedArrays) -> str:
    checksum = hashlib.sha256(json.dumps(members).encode())
    for name in sorted(arrays):
        checksum.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<")).tobytes())
    return checksum.hexdigest()
