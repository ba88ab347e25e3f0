"""Reads, inspects and writes ONNX files."""

import contextlib
import copy
import math
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from metrix._models.base import Input, packed_bytes
from metrix._models.onnx import decoder
from metrix._util.files import replacing, write_atomically
from metrix._util.messages import explaining

# A protocol buffer holds 2 GiB. Past this many bytes, the weights go to a file of their own.
MAX_INLINE_BYTES = 3 * 2**29
DEFAULTS_IR_VERSION = 4  # Earlier versions list every weight among the inputs.
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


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
            load_weight(tensor, path)
    return model


def weight_files(model: ModelProto, path: Path) -> list[Path]:
    """The external files that the model at `path` names."""
    return sorted({_weight_file(location, path) for location in _locations(model)})


def _locations(model: ModelProto) -> set[str]:
    return {ExternalDataInfo(it).location for it in filter(uses_external_data, tensors(model))}


def _weight_file(location: str, path: Path) -> Path:
    """The file at `location`. Were any file allowed, its bytes could end up in a saved model."""
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        raise ValueError(f"its weights must lie in its own folder, but it names {relative}")
    real = (path.parent / relative).resolve()
    if not any(map(real.is_relative_to, _folders_of(path))):
        raise ValueError(
            f"its weights must lie in its own folder or its download cache, but {relative} is a "
            f"link to {real}; if that file does hold them, copy it in place of the link"
        )
    return path.parent / relative


def _folders_of(path: Path) -> Iterator[Path]:
    """The folders that may hold the weights of the model at `path`."""
    folder = path.parent.resolve()
    yield from (folder, path.resolve().parent)
    # Hugging Face links a snapshot's files to blobs of its repository or of the whole cache.
    for each in (folder, *folder.parents):
        if each.name in ("snapshot", "snapshots"):
            yield from (each.parent / "blobs", each.parent.parent / "blobs")


def load_weight(tensor: TensorProto, model_path: Path) -> None:
    """Move an external tensor's bytes into it."""
    # onnx's own loader refuses symbolic and hard links, of which download caches are made.
    where = ExternalDataInfo(tensor)
    path = _weight_file(where.location, model_path)
    start, size = where.offset or 0, where.length or _size(tensor)
    if start + size > path.stat().st_size:
        raise ValueError(f"{path} is cut short; copy or download it again")
    with path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(size)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def values(tensor: TensorProto, model_path: Path) -> NDArray[Any]:
    """A tensor's values. An external tensor stays so."""
    if uses_external_data(tensor):
        load_weight(tensor := copy.deepcopy(tensor), model_path)
    return onnx.numpy_helper.to_array(tensor)


def write(model: ModelProto, path: Path) -> None:
    """Write `model` atomically, and delete the weights file of the one that it replaces."""
    outdated = _saved_weights(path)
    if is_large(model):
        _write_in_two_files(model, path)
    else:
        write_atomically(path, model.SerializeToString())
    for each in outdated:
        each.unlink(missing_ok=True)


def _write_in_two_files(model: ModelProto, path: Path) -> None:
    # The weights get a new name, so that the old model stays whole until the new one is in place.
    weights = path.resolve().with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    try:
        with replacing(path) as draft:
            onnx.save_model(
                copy.deepcopy(model),  # Saving takes the weights out of the model.
                draft,
                format="protobuf",
                save_as_external_data=True,
                location=weights.name,
            )
            if weights.exists():  # Small tensors stay in the model's own file.
                with weights.open("rb+") as file:
                    os.fsync(file.fileno())
                shutil.copymode(path if path.exists() else draft, weights)
    except BaseException:
        weights.unlink(missing_ok=True)
        raise


def _saved_weights(path: Path) -> list[Path]:
    """The weights file that `write` gave the model now at `path`. Other tools' may be shared."""
    folder, pattern = path.resolve().parent, re.escape(path.name) + r"\.[0-9a-f]{8}\.data"
    with contextlib.suppress(OSError, ValueError):
        if ours := {it.name for it in folder.iterdir() if re.fullmatch(pattern, it.name)}:
            return [folder / name for name in ours & _locations(read(path, weights=False))]
    return []


def inputs(model: ModelProto, title: str) -> tuple[Input, ...]:
    """The inputs that a caller can feed. One that is also an initializer has that as a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    found = []
    for value in model.graph.input:
        tensor, has_default = value.type.tensor_type, value.name in defaults
        if has_default and model.ir_version < DEFAULTS_IR_VERSION:
            continue
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise ValueError(f"{title}: input {value.name!r} is not a tensor of a known type")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        declared = shape if tensor.HasField("shape") else None
        found.append(Input(value.name, _dtype(tensor.elem_type), declared, has_default))
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.output}
    return decoder.marked(found, has_logits_by_token=ranks.get("logits") == 3)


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


def tensors(part: Any) -> Iterator[TensorProto]:
    """Every tensor in a model or a part of one: initializers and constants, sparse ones too."""
    if isinstance(part, TensorProto):
        yield part
    elif not isinstance(part, onnx.ValueInfoProto):
        for field, value in part.ListFields():
            if field.message_type:
                for each in [value] if hasattr(value, "ListFields") else value:
                    yield from tensors(each)


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node or its subgraphs read."""
    yield from node.input
    for body in subgraphs(node):
        yield from (name for inner in body.node for name in inner.input)
        yield from (value.name for value in body.output)


def attribute(node: NodeProto, name: str, default: object) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def weight_bytes(model: ModelProto) -> int:
    # Trees and linear models keep their weights in lists, and so may a constant.
    holders = (it for it in nodes(model) if it.domain == "ai.onnx.ml" or it.op_type == "Constant")
    listed = (4 * len(each.floats) + 8 * len(each.ints) for it in holders for each in it.attribute)
    return sum(map(_size, tensors(model))) + sum(listed)


def tied_bytes(model: ModelProto, path: Path) -> int:
    """The size of the copies of float embedding tables, which exporters make for a tied layer."""
    looked_up = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    matrices = [
        it for it in model.graph.initializer if len(it.dims) == 2 and it.data_type in _FLOATS
    ]
    return sum(
        {
            other.name: _size(other)
            for table in matrices
            if table.name in looked_up
            for other in matrices
            if other.name not in looked_up and sorted(other.dims) == sorted(table.dims)
            if copying_operator(values(table, path), values(other, path))
        }.values()
    )


def copying_operator(original: NDArray[Any], other: NDArray[Any]) -> str | None:
    """The operator that makes `other` out of `original`, if it is the same or its transpose."""
    for op_type, made in (("Identity", original), ("Transpose", original.T)):
        is_alike = made.dtype == other.dtype and np.array_equal(made[:1], other[:1])
        if is_alike and np.array_equal(made, other):
            return op_type
    return None


def is_large(model: ModelProto) -> bool:
    return weight_bytes(model) > MAX_INLINE_BYTES


def _size(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return packed_bytes(math.prod(tensor.dims), _dtype(tensor.data_type))


def _dtype(code: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    return dtype
