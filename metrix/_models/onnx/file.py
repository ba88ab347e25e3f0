"""Reads, inspects and writes ONNX files."""

import contextlib
import copy
import json
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from metrix._models.base import Input, Range, Ranges
from metrix._util.extras import MissingExtraError
from metrix._util.files import replacing, write_atomically

# A protocol buffer holds 2 GiB. Past this many bytes, the weights go to a file of their own.
MAX_INLINE_BYTES = 3 * 2**29
_RANGES_KEY = "metrix.ranges.v1"


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn the errors of onnx and onnxruntime, which share no base class, into `ValueError`."""
    try:
        yield
    except (MemoryError, MissingExtraError):
        raise
    except Exception as error:
        raise ValueError(f"{what}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="metrix-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def read(path: Path, *, weights: bool) -> ModelProto:
    """The model at `path`. Its external weights are only read if `weights` is set."""
    with path.open("rb") as file, explaining(f"{path} can't be read as an ONNX model"):
        model = onnx.load(file, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it has no graph")
        for tensor in filter(uses_external_data, tensors(model) if weights else ()):
            _load_weight(tensor, path.parent)
    return model


def weight_files(model: ModelProto, folder: Path) -> list[Path]:
    """The external files that a model in `folder` names."""
    return sorted({_weight_file(it, folder) for it in filter(uses_external_data, tensors(model))})


def _weight_file(tensor: TensorProto, folder: Path) -> Path:
    location = Path(os.path.normpath(ExternalDataInfo(tensor).location))
    if location.anchor or ".." in location.parts:
        raise ValueError(f"its weights must lie in its own folder, but it names {location}")
    return folder / location


def _load_weight(tensor: TensorProto, folder: Path) -> None:
    # onnx's own loader refuses symbolic and hard links, of which download caches are made.
    where, path = ExternalDataInfo(tensor), _weight_file(tensor, folder)
    start, size = where.offset or 0, where.length or _size(tensor)
    if start + size > path.stat().st_size:
        raise ValueError(f"{path} is cut short; copy or download it again")
    with path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(size)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def write(model: ModelProto, path: Path) -> None:
    """Write `model` atomically. A large one gets a weights file under a new name."""
    if not is_large(model):
        write_atomically(path, model.SerializeToString())
        return
    with replacing(path) as draft:
        weights = draft.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
        try:
            onnx.save_model(
                copy.deepcopy(model),  # Saving takes the weights out of the model.
                draft,
                format="protobuf",
                save_as_external_data=True,
                location=weights.name,
            )
        except BaseException:
            weights.unlink(missing_ok=True)
            raise


def inputs(model: ModelProto, title: str) -> tuple[Input, ...]:
    """The inputs that a caller must feed. Old exporters list the weights among them too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    found = []
    for value in (value for value in model.graph.input if value.name not in weights):
        tensor = value.type.tensor_type
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise ValueError(f"{title}: input {value.name!r} is not a tensor of a known type")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        declared = shape if tensor.HasField("shape") else None
        found.append(Input(value.name, _dtype(tensor.elem_type), declared))
    return tuple(found)


def subgraphs(*nodes: NodeProto) -> Iterator[GraphProto]:
    """The bodies of those nodes that are an If, a Loop or a Scan, however deeply they nest."""
    for body in (each.g for node in nodes for each in node.attribute if each.HasField("g")):
        yield body
        yield from subgraphs(*body.node)


def graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *subgraphs(*model.graph.node)]


def nodes(model: ModelProto) -> list[NodeProto]:
    """Every node, in the main graph, in subgraphs and in functions."""
    return [node for each in (*graphs(model), *model.functions) for node in each.node]


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and constant."""
    yield from (tensor for graph in graphs(model) for tensor in graph.initializer)
    yield from (each.t for node in nodes(model) for each in node.attribute if each.HasField("t"))


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node or its subgraphs read."""
    yield from node.input
    for body in subgraphs(node):
        yield from (name for inner in body.node for name in inner.input)
        yield from (value.name for value in body.output)


def attribute(node: NodeProto, name: str, default: float) -> Any:
    values = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def weight_bytes(model: ModelProto) -> int:
    return sum(map(_size, tensors(model)))


def is_large(model: ModelProto) -> bool:
    return weight_bytes(model) > MAX_INLINE_BYTES


def note_ranges(model: ModelProto, ranges: Ranges) -> None:
    """Keep the ranges in the model's metadata, so that a report on its file can show them."""
    pairs = {name: list(map(float, pair)) for name, pair in ranges.items() if pair is not None}
    model.metadata_props.add(key=_RANGES_KEY, value=json.dumps(pairs))


def noted_ranges(model: ModelProto) -> dict[str, Range] | None:
    """What `note_ranges` kept. The model runs without it, so a damaged note counts as none."""
    text = next((each.value for each in model.metadata_props if each.key == _RANGES_KEY), "")
    try:
        ranges = {name: (float(low), float(high)) for name, (low, high) in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return ranges if all(-math.inf < a <= b < math.inf for a, b in ranges.values()) else None


def _size(tensor: TensorProto) -> int:
    count = math.prod(tensor.dims)
    if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
        return int(count + 1) // 2
    return int(count * _dtype(tensor.data_type).itemsize)


def _dtype(code: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    return dtype
