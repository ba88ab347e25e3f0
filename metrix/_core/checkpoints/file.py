"""The checkpoint file: a preamble, a JSON header, the arrays' bytes, and a checksum of them all."""

import copy
import hashlib
import json
import math
import os
import struct
from pathlib import Path

import numpy as np

from metrix._core.base import EvalMetric, leaves
from metrix._core.checkpoints import contents, version_1
from metrix._core.checkpoints.contents import VERSION, CheckpointError, Contents, check_version
from metrix._core.metric import Metric
from metrix._core.registry import create
from metrix._util.files import PathLike, replacing

MAX_FILE_BYTES = 2**31
MAX_HEADER_BYTES = 2**26

_MAGIC = b"\x89METRIX\n"
_PREAMBLE = struct.Struct("<8sIIQ")  # Magic, version, the header's length, the file's length.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LIMITS = f"the limit is {MAX_FILE_BYTES >> 30} GiB, with a header of {MAX_HEADER_BYTES >> 20} MiB"


def save(metric: EvalMetric, path: PathLike) -> None:
    """Write a metric's configuration, window and epoch to a file that later releases read too.

    The file holds no pickle. It is written atomically, so a killed save leaves the last good one.

    >>> import metrix, tempfile
    >>> metric = metrix.Mean()
    >>> metric.update(None, [1, 3])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(metric, f"{folder}/epoch.metrix")
    ...     load(f"{folder}/epoch.metrix").get()
    ('mean', 2.0)

    Args:
        metric: any metric, which is not changed.
        path: the file.

    Raises:
        TypeError: if a metric in MXNet's style keeps something that a file cannot hold.
        OSError: if the file cannot be written.
    """
    leaves(metric)
    header, arrays, _ = contents.capture(metric._holders(), keep_empty=False)
    config = metric.get_config()
    _write(Contents({"config": config if _is_json(config) else None, **header}, arrays), path)


def load(path: PathLike, like: EvalMetric | None = None) -> EvalMetric:
    """Read a metric that `save` wrote. It goes on with any number of devices.

    >>> import metrix, tempfile
    >>> metric = metrix.from_function(lambda labels, preds: 2 * preds, name="twice")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(metric, f"{folder}/epoch.metrix")
    ...     load(f"{folder}/epoch.metrix", like=metric)
    <FunctionMean 'twice'>

    Args:
        path: the file.
        like: a metric made as the saved one was, which is not changed. It is needed for those
            made of a function, and for classes that are not registered.

    Returns:
        A new metric, with the saved window and epoch.

    Raises:
        CheckpointError: if the file is damaged, foreign, newer or of another metric.
    """
    with contents.errors_of(f"cannot load {path}"):
        stored = _read(path)
        metric = _rebuild(stored) if like is None else copy.deepcopy(like)
        contents.restore(metric._holders(), stored)
    return metric


def _rebuild(stored: Contents) -> EvalMetric:
    config, entries = stored.header["config"], stored.header["members"]
    kinds = [entry["kind"] for entry in entries]

    def refusal(reason: str) -> CheckpointError:
        return CheckpointError(
            f"it holds {', '.join(kinds)}, which cannot be rebuilt ({reason}); make that metric, "
            "and pass it as like="
        )

    if not isinstance(config, dict):
        raise refusal("it is made of a function or another object that a file cannot hold")
    try:
        metric = create(version_1.config(config) if stored.version == 1 else config)
    except (ValueError, TypeError) as error:
        raise refusal(str(error)[:200]) from None
    holders = metric._holders()
    if [holder.kind for holder in holders] != contents.kinds_of(stored, holders):
        raise refusal("another class is registered under its name")
    for member, entry in zip(leaves(metric), entries, strict=True):
        # It is no argument, and may have been set since the metric was made.
        if isinstance(member, Metric) and entry["higher_is_better"] is not member.higher_is_better:
            member.higher_is_better = entry["higher_is_better"]
    return metric


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(each) for key, each in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)


def _write(stored: Contents, path: PathLike) -> None:
    arrays = {name: x.astype(x.dtype.newbyteorder("<"), "C") for name, x in stored.arrays.items()}
    index = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps(stored.header | {"arrays": index}).encode()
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


def _read(path: PathLike) -> Contents:
    if Path(path).exists() and not Path(path).is_file():
        raise CheckpointError("it is a folder or a device; name the file that metrix.save wrote")
    with Path(path).open("rb") as file:
        version, header_size = _check_preamble(
            file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size
        )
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
    return Contents(header, arrays, version)


def _check_preamble(preamble: bytes, size: int) -> tuple[int, int]:
    """All that can be refused before the file is read. Gives the version and header's length."""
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
    return version, header_size
