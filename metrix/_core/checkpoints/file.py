"""The checkpoint file: a preamble, a JSON header, the arrays' bytes, and a checksum of them all."""

import hashlib
import json
import math
import os
import struct
from pathlib import Path

import numpy as np

from metrix._core.checkpoints.contents import VERSION, CheckpointError, Contents, check_version
from metrix._util.files import PathLike, replacing

MAX_FILE_BYTES = 2**31
MAX_HEADER_BYTES = 2**26

_MAGIC = b"\x89METRIX\n"
_PREAMBLE = struct.Struct("<8sIIQ")  # Magic, version, the header's length, the file's length.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LIMITS = f"the limit is {MAX_FILE_BYTES >> 30} GiB, with a header of {MAX_HEADER_BYTES >> 20} MiB"


def write(contents: Contents, path: PathLike) -> None:
    arrays = {name: x.astype(x.dtype.newbyteorder("<"), "C") for name, x in contents.arrays.items()}
    index = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps(contents.header | {"arrays": index}).encode()
    size = _PREAMBLE.size + len(header) + sum(x.nbytes for x in arrays.values()) + _CHECKSUM_BYTES
    if size > MAX_FILE_BYTES or len(header) > MAX_HEADER_BYTES:
        raise ValueError(f"cannot save {size:,} bytes: {_LIMITS}; save the members one by one")
    checksum = hashlib.sha256()
    with replacing(path) as draft, draft.open("wb") as file:
        preamble = _PREAMBLE.pack(_MAGIC, VERSION, len(header), size)
        for part in (preamble, header, *(array.tobytes() for array in arrays.values())):
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest())


def read(path: PathLike) -> Contents:
    if Path(path).exists() and not Path(path).is_file():
        raise CheckpointError("it is a folder or a device; name the file that metrix.save wrote")
    with Path(path).open("rb") as file:
        header_size = _check_preamble(file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size)
        file.seek(0)
        content = memoryview(file.read())
    body = content[:-_CHECKSUM_BYTES]
    if hashlib.sha256(body).digest() != content[-_CHECKSUM_BYTES:]:
        raise CheckpointError("its checksum is wrong, so it is damaged; use an earlier one")
    start = _PREAMBLE.size + header_size
    header, arrays = json.loads(bytes(body[_PREAMBLE.size : start])), {}
    for name, dtype, shape in header.pop("arrays"):
        array = np.frombuffer(body, np.dtype(dtype), math.prod(map(int, shape)), start)
        arrays[name] = array.reshape(shape).astype(array.dtype.newbyteorder("="))
        start += array.nbytes
    return Contents(header, arrays)


def _check_preamble(preamble: bytes, size: int) -> int:
    """All that can be refused before the file is read. Gives the header's length."""
    if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
        raise CheckpointError("it is no metrix checkpoint; name a file that metrix.save wrote")
    if len(preamble) < _PREAMBLE.size:
        raise CheckpointError(f"it is truncated, at {size} bytes; use an earlier one")
    _, version, header_size, declared = _PREAMBLE.unpack(preamble)
    check_version(version)
    if size > MAX_FILE_BYTES or header_size > MAX_HEADER_BYTES:
        raise CheckpointError(f"it is too large: {_LIMITS}; metrix.save writes no such file")
    if size != declared:
        fault = "truncated" if size < declared else "damaged"
        raise CheckpointError(
            f"it is {fault}: {size:,} bytes, not {declared:,}; use an earlier one"
        )
    return int(header_size)
