"""What statistics, plan and weights files share: versioned JSON, read with every field checked."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from metrix._models import ModelInputs
from metrix._util.files import PathLike
from metrix.quant._layers import SUMS, Fingerprint, Layer

T = TypeVar("T")
# Whatever a file holds, before it has been checked.
Json: TypeAlias = Any

# The newest version of each kind of file.
VERSIONS = {"plan": 3, "ranges": 1, "statistics": 2, "weights": 2}
MAX_FILE_BYTES = 256 * 2**20
# A quantized ONNX file has its ranges in its metadata, so that a report on it can show them.
RANGES_KEY = "metrix.ranges.v1"
_SEAL = "json_crc32"
_LARGEST = float(np.finfo(np.float32).max)
_DTYPES = {
    "bool",
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


class DamagedError(ValueError):
    """A field is missing, or holds what no writer would have put there."""


def header(kind: str) -> dict[str, Json]:
    return {"format": f"metrix.{kind}", "version": VERSIONS[kind]}


def sealed(document: dict[str, Json]) -> str:
    """The document as JSON, with a checksum that `check_seal` verifies."""
    return json.dumps(document | {_SEAL: _crc32(document)}, separators=(",", ":"))


def check_seal(document: dict[str, Json]) -> None:
    content = {key: value for key, value in document.items() if key != _SEAL}
    check(document.get(_SEAL) == _crc32(content), "its contents fail their checksum")


def _crc32(document: dict[str, Json]) -> int:
    return zlib.crc32(json.dumps(document).encode())


def read(path: PathLike, kind: str, decode: Callable[[dict[str, Json]], T]) -> T:
    """Read a file of this kind, or raise a `ValueError` that says what is wrong with it."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for a {kind} file")
    return parse(content, path, kind, decode)


def parse(
    content: bytes | str, path: PathLike, kind: str, decode: Callable[[dict[str, Json]], T]
) -> T:
    """As `read`, for JSON text that has been taken from the file at `path`."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not a metrix {kind} file: {error}") from None
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"metrix.{kind}":
        instead = f", but a {found!r:.40} file" if isinstance(found, str) else ""
        raise ValueError(f"{path} is not a metrix {kind} file{instead}")
    try:
        version = whole(document.get("version"), "version", least=1)
        if version <= VERSIONS[kind]:
            return decode(document)
    except (DamagedError, RecursionError) as error:
        raise ValueError(f"{path} is a damaged {kind} file: {error}") from None
    raise ValueError(
        f"{path} is a version {version} {kind} file, and this metrix reads up to version "
        f"{VERSIONS[kind]}; upgrade metrix"
    )


def check(condition: object, message: str) -> None:
    if not condition:
        raise DamagedError(message)


def field(record: Json, name: str, kind: type[T]) -> T:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise DamagedError(f"{name!r} is missing, or is not a {kind.__name__}")
    return value


def whole(value: Json, name: str, *, least: int = 0) -> int:
    check(type(value) is int and least <= value < 2**63, f"{name!r} holds {value!r:.40}")
    return int(value)


def real(value: Json, name: str, *, largest: float = _LARGEST) -> float:
    check(type(value) in (int, float) and abs(value) <= largest, f"{name!r} holds {value!r:.40}")
    return float(value)


def decode_range(pair: Json, name: str) -> tuple[float, float]:
    check(isinstance(pair, list) and len(pair) == 2, f"{name!r} holds {pair!r:.40}, not a range")
    low, high = (real(end, name) for end in pair)
    check(low <= high, f"{name!r} holds a range from {low} down to {high}")
    return low, high


def encode_layer(layer: Layer) -> dict[str, Json]:
    return {
        "name": layer.name,
        "type": layer.kind,
        "shape": list(layer.shape),
        "checksum": layer.checksum,
        "fingerprint": layer.fingerprint and layer.fingerprint._asdict(),
    }


def decode_layer(record: Json, obstacle: str | None = None) -> Layer:
    return Layer(
        field(record, "name", str),
        field(record, "type", str),
        tuple(whole(size, "shape") for size in field(record, "shape", list)),
        real(record.get("checksum"), "checksum", largest=1e300),
        obstacle,
        fingerprint=_decode_fingerprint(record.get("fingerprint")),
    )


def decode_parameters(document: dict[str, Json]) -> tuple[Layer, ...]:
    """The model's arrays other than its layers' weights. Older files don't list them."""
    return tuple(map(decode_layer, field({"parameters": []} | document, "parameters", list)))


def _decode_fingerprint(record: Json) -> Fingerprint | None:
    if record is None:
        return None
    sums = tuple(real(each, "sums", largest=1e100) for each in field(record, "sums", list))
    check(len(sums) == SUMS, f"a fingerprint has {len(sums)} sums")
    crc32, tolerance = (
        whole(record.get("crc32"), "crc32"),
        real(record.get("tolerance"), "tolerance"),
    )
    return Fingerprint(crc32, sums, tolerance)


def encode_inputs(inputs: ModelInputs) -> Json:
    """The shapes and types of a batch; None if it holds more than tuples, lists and dicts."""
    try:
        return _encode_node(inputs)
    except NotImplementedError:
        return None


def _encode_node(node: ModelInputs) -> dict[str, Json]:
    if isinstance(node, jax.ShapeDtypeStruct) and node.dtype.name in _DTYPES:
        return {"shape": list(node.shape), "dtype": node.dtype.name}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode_node(each) for each in node]}
    if type(node) is dict and all(isinstance(key, str) for key in node):
        return {"dict": {key: _encode_node(each) for key, each in node.items()}}
    if (
        node is None
        or type(node) in (bool, int, str)
        or (type(node) is float and math.isfinite(node))
    ):
        return {"value": node}
    raise NotImplementedError


def decode_inputs(record: Json) -> ModelInputs:
    if record is None:
        return None
    check(isinstance(record, dict), "'inputs' is not a description of a batch")
    if "dtype" in record:
        check(field(record, "dtype", str) in _DTYPES, "'inputs' has an unknown dtype")
        shape = [whole(size, "shape") for size in field(record, "shape", list)]
        return jax.ShapeDtypeStruct(shape, jnp.dtype(record["dtype"]))
    if "dict" in record:
        return {key: decode_inputs(each) for key, each in field(record, "dict", dict).items()}
    for kind in (tuple, list):
        if kind.__name__ in record:
            return kind(map(decode_inputs, field(record, kind.__name__, list)))
    value = record.get("value", [])
    check(not isinstance(value, list | dict), "'inputs' is not a description of a batch")
    return value


def noted_ranges(metadata: Mapping[str, str]) -> dict[str, tuple[float, float]] | None:
    """The ranges in a model's metadata. It runs without them, so a damaged note counts as none."""
    try:
        return {k: decode_range(v, k) for k, v in json.loads(metadata.get(RANGES_KEY, "")).items()}
    except (ValueError, AttributeError, RecursionError):
        return None
