"""Reads, inspects and writes ONNX's protocol buffers."""

import contextlib
import copy
import json
import math
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from metrix._models.base import Range, Ranges
from metrix._models.onnx_session import Input, Session, explaining
from metrix._util.extras import require
from metrix._util.files import replacing, write_atomically

# A protocol buffer holds 2 GiB. Past this many bytes, weights go to a file of their own.
MAX_INLINE_BYTES = 3 * 2**29
_RANGES_KEY = "metrix.ranges.v1"


def onnx() -> Any:
    return require("onnx", extra="onnx")


def read(path: Path, *, weights: bool) -> Any:
    """The model at `path`. Its external weight files are only read if `weights` is set."""
    load = onnx().load
    with path.open("rb") as file, explaining(f"{path} can't be read as an ONNX model"):
        model = load(file, format="protobuf", load_external_data=weights)
    if not model.graph.output:
        raise ValueError(f"{path} can't be read as an ONNX model: it has no graph")
    return model


def write(model: Any, path: Path) -> None:
    """Write `model` atomically. A large one gets a weights file under a new name."""
    if not is_large(model):
        write_atomically(path, model.SerializeToString())
        return
    with replacing(path) as draft:
        weights = draft.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
        try:
            onnx().save_model(
                copy.deepcopy(model),  # Saving takes the weights out of the model.
                draft,
                format="protobuf",
                save_as_external_data=True,
                location=weights.name,
            )
        except BaseException:
            weights.unlink(missing_ok=True)
            raise


def session(model: Any, title: str) -> Session:
    if not is_large(model):
        return Session(model.SerializeToString(), inputs(model, title), title)
    with scratch_folder() as folder:
        write(model, folder / "model.onnx")
        return Session(str(folder / "model.onnx"), inputs(model, title), title)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="metrix-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def inputs(model: Any, title: str) -> tuple[Input, ...]:
    """What a caller must feed. Old exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    found = []
    for value in (value for value in model.graph.input if value.name not in weights):
        tensor = value.type.tensor_type
        if tensor.elem_type not in onnx().helper.get_all_tensor_dtypes():
            raise ValueError(f"{title}: input {value.name!r} is not a tensor of a known type")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        declared = shape if tensor.HasField("shape") else None
        found.append(Input(value.name, _dtype(tensor.elem_type), declared))
    return tuple(found)


def inner_nodes(node: Any) -> Iterator[Any]:
    """The nodes in the bodies of an If, Loop or Scan, however deep."""
    for body in _bodies(node):
        for inner in body.node:
            yield inner
            yield from inner_nodes(inner)


def reads(node: Any) -> Iterator[str]:
    """The tensors that a node or its bodies read."""
    yield from node.input
    for body in _bodies(node):
        yield from (name for inner in body.node for name in reads(inner))
        yield from (value.name for value in body.output)


def _bodies(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def attribute(node: Any, name: str, default: Any) -> Any:
    values = (onnx().helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def weight_bytes(model: Any) -> int:
    return sum(_size(tensor) for tensor in _tensors(model.graph))


def is_large(model: Any) -> bool:
    return weight_bytes(model) > MAX_INLINE_BYTES


def note_ranges(model: Any, ranges: Ranges) -> None:
    """Keep the ranges in the model's metadata, so that a report on its file can show them."""
    pairs = {name: list(map(float, pair)) for name, pair in ranges.items() if pair is not None}
    model.metadata_props.add(key=_RANGES_KEY, value=json.dumps(pairs))


def noted_ranges(model: Any) -> dict[str, Range] | None:
    """What `note_ranges` kept. The model runs without it, so a damaged note counts as none."""
    text = next((each.value for each in model.metadata_props if each.key == _RANGES_KEY), "")
    try:
        ranges = {name: (float(low), float(high)) for name, (low, high) in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return ranges if all(-math.inf < a <= b < math.inf for a, b in ranges.values()) else None


def weight_files(model: Any) -> list[str]:
    """The external files that the model names, relative to its folder."""
    entries = (entry for tensor in _tensors(model.graph) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for body in _bodies(node):
            yield from _tensors(body)


def _size(tensor: Any) -> int:
    count = math.prod(tensor.dims)
    if "INT4" in onnx().TensorProto.DataType.Name(tensor.data_type):
        return int(count + 1) // 2
    return int(count * _dtype(tensor.data_type).itemsize)


def _dtype(code: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(onnx().helper.tensor_dtype_to_np_dtype(code))
    return dtype
