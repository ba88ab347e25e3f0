"""The files of plans, statistics and weights. This imports msgspec, so it is imported on use.

Each `_Stored` class is the schema of a part of a file. Its `read` checks what types can't express.
"""

import contextlib
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from metrix._models import ModelInputs
from metrix._util.extras import require
from metrix._util.files import PathLike, replacing
from metrix._util.typing import HostArray
from metrix.quant._calibration.activations import BINS, MANTISSA_BITS
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._calibration.float_scores import Entry, FloatScores
from metrix.quant._calibration.observations import Observations
from metrix.quant._layers import (
    PLAN_KEY,
    RANGES_KEY,
    SUMS,
    Fingerprint,
    Layer,
    Range,
    Ranges,
    Smoothing,
)
from metrix.quant._matching import ModelRecord
from metrix.quant._plan.recipe import LayerPlan, Recipe, quantized_as
from metrix.quant._scheme import Scheme

T = TypeVar("T", covariant=True)

# The newest version of each kind of file.
VERSIONS = {"plan": 3, "ranges": 1, "statistics": 2, "weights": 2}
MAX_FILE_BYTES = 256 * 2**20
_SEAL = "json_crc32"
_LARGEST = float(np.finfo(np.float32).max)
_DTYPES = {
    "bool",
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}

Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Single = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]
Double = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
Factor = Annotated[float, Meta(gt=1e-37, le=_LARGEST)]
Bounds = tuple[Single, Single]


class _Schema(Protocol[T]):
    def read(self) -> T: ...


def _check(condition: object, fault: str) -> None:
    if not condition:
        raise msgspec.ValidationError(fault)


def _check_ranges(ranges: Mapping[str, Range]) -> None:
    for name, (low, high) in ranges.items():
        _check(low <= high, f"{name!r} has a range from {low} down to {high}")


class _StoredHeader(Struct):
    version: Count


class _StoredInputs(Struct):
    """An array's shape and type, a container, or a plain value."""

    dtype: str | None = None
    shape: tuple[Whole, ...] | None = None
    as_dict: "dict[str, _StoredInputs] | None" = msgspec.field(default=None, name="dict")
    as_tuple: "list[_StoredInputs] | None" = msgspec.field(default=None, name="tuple")
    as_list: "list[_StoredInputs] | None" = msgspec.field(default=None, name="list")
    value: bool | int | float | str | UnsetType | None = UNSET

    def read(self) -> ModelInputs:
        if self.dtype in _DTYPES and self.shape is not None:
            return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))
        if self.as_dict is not None:
            return {key: each.read() for key, each in self.as_dict.items()}
        for kind, members in ((tuple, self.as_tuple), (list, self.as_list)):
            if members is not None:
                return kind(each.read() for each in members)
        _check(self.value is not UNSET, "'inputs' is not a description of a batch")
        return self.value


class _StoredFingerprint(Struct):
    crc32: Whole
    sums: Annotated[tuple[Double, ...], Meta(min_length=SUMS, max_length=SUMS)]
    tolerance: Single


class _StoredLayer(Struct, kw_only=True):
    name: str
    type: str
    shape: tuple[Whole, ...]
    checksum: Double
    fingerprint: _StoredFingerprint | None = None
    obstacle: str | None = None

    def read(self) -> Layer:
        stored = self.fingerprint
        found = Fingerprint(stored.crc32, stored.sums, stored.tolerance) if stored else None
        return Layer(self.name, self.type, self.shape, self.checksum, self.obstacle, found)


class _StoredModel(Struct, kw_only=True):
    layers: Sequence[_StoredLayer]
    parameters: Sequence[_StoredLayer] = ()
    inputs: _StoredInputs | None = None

    def record(self) -> ModelRecord:
        _check(len({it.name for it in self.layers}) == len(self.layers), "two layers share a name")
        return ModelRecord(
            tuple(each.read() for each in self.layers),
            tuple(each.read() for each in self.parameters),
            self.inputs and self.inputs.read(),
        )


class _StoredChoice(_StoredLayer):
    precision: str
    range: Bounds | UnsetType | None = UNSET
    reason: str = "the plan says so"
    scheme: dict[str, Any] | None = None
    note: str | None = None

    def choice(self, scheme: Scheme) -> LayerPlan:
        name, precision = self.name, self.precision
        if precision == "float32":
            return LayerPlan(name, self.type, precision, reason=self.reason)
        own = scheme.for_layer(name)
        formats = {each.name for each in (own.weights, own.embeddings) if each}
        _check(precision in formats, f"{name!r} has precision {precision!r:.40}")
        if self.range is UNSET:
            fault = f"{name!r} is in {precision}, and needs a range (null for dynamic)"
            raise msgspec.ValidationError(fault)
        _check_ranges({name: self.range} if self.range else {})
        return quantized_as(LayerPlan(name, self.type, precision, self.range, note=self.note), own)


class _StoredPlan(_StoredModel):
    layers: Sequence[_StoredChoice]
    version: int
    method: str
    tensors: dict[str, Bounds]
    scheme: dict[str, Any] = {}
    smoothing: dict[str, Annotated[tuple[Factor, ...], Meta(min_length=1)]] | None = None
    directions: dict[
        str, Annotated[tuple[tuple[Single, ...], ...], Meta(min_length=1, max_length=64)]
    ] = {}
    note: str | None = None
    gptq_version: Literal[1, 2] = 1

    def read(self) -> Recipe:
        is_whole = self.smoothing is not None and self.scheme.keys() == Scheme().arguments().keys()
        _check(
            is_whole or self.version == 1, "'scheme' or 'smoothing' has other fields than it must"
        )
        _check(not any(it.name in self.tensors for it in self.layers), "two layers share a name")
        _check_ranges(self.tensors)
        exceptions = {it.name: self._scheme(it.scheme) for it in self.layers if it.scheme}
        scheme = replace(self._scheme({}), exceptions=exceptions, gptq_version=self.gptq_version)
        layers, smoothing = tuple(it.choice(scheme) for it in self.layers), self.smoothing or {}
        calibrated = self.tensors, smoothing, self.directions
        return Recipe(self.record(), layers, self.method, scheme, *calibrated, self.note)

    def _scheme(self, changes: Mapping[str, Any]) -> Scheme:
        try:
            scheme = Scheme.of(**{**self.scheme, **changes})
        except (TypeError, ValueError, OverflowError) as error:
            raise msgspec.ValidationError(f"in 'scheme', {error!s:.200}") from None
        return replace(scheme, dynamic=self.method == "dynamic" and bool(scheme.activations))


class _StoredDistribution(Struct):
    channels: list[Bounds | None]
    zeros: Whole
    non_finite: Whole
    bins: list[Annotated[int, Meta(ge=0, lt=BINS)]]
    counts: list[Count]
    sums: list[list[Double]] | None = None

    def read(self) -> Distribution:
        finite = sum(self.counts) + self.zeros
        is_ordered = all(low <= high for low, high in filter(None, self.channels))
        _check(is_ordered, "'channels' has a range that runs downwards")
        _check(len(self.bins) == len(self.counts), "'bins' and 'counts' differ in length")
        _check(self.bins == sorted(set(self.bins)), "'bins' is out of order")
        _check(finite < 2**63 and any(self.channels) == bool(finite), "'counts' doesn't fit")
        ends = np.array([pair or (np.inf, -np.inf) for pair in self.channels]).reshape(-1, 2)
        bins, counts = np.array([self.bins, self.counts], np.int64)
        rows = [[0.0] * len(ends)] if self.sums is None else self.sums
        fits = len(rows) in (1, 1 + len(ends)) and all(len(row) == len(ends) for row in rows)
        _check(fits, "'sums' doesn't fit 'channels'")
        sums = np.array(rows)
        seen = Distribution(ends[:, 0], ends[:, 1], sums, bins, counts, self.zeros, self.non_finite)
        return seen.with_estimated_sums() if self.sums is None else seen


class _StoredScore(Struct):
    shape: Annotated[list[Whole], Meta(max_length=8)]
    values: list[Double | Literal["nan", "inf", "-inf"]]
    weight: Annotated[float, Meta(ge=0, le=_LARGEST)] | None = None

    def read(self) -> Entry:
        shape, values = self.shape, list(map(float, self.values))
        fits = max(shape, default=0) <= len(values) == math.prod(shape)
        _check(fits, "a metric's 'values' don't fit its 'shape'")
        return Entry(np.reshape(values, shape) if shape else values[0], self.weight)


class _StoredStatistics(_StoredModel):
    num_examples: Count
    mantissa_bits: Annotated[int, Meta(ge=MANTISSA_BITS, le=MANTISSA_BITS)]
    tensors: dict[str, _StoredDistribution]
    metrics: dict[str, _StoredScore]
    metrics_error: str | None = None
    metrics_state: str | None = None

    def read(self) -> Observations:
        seen = {name: each.read() for name, each in self.tensors.items()}
        _check(
            all(it.obstacle or it.name in seen for it in self.layers), "a layer has no statistics"
        )
        entries = {name: each.read() for name, each in self.metrics.items()}
        scores = FloatScores(entries, self.metrics_error, self.metrics_state)
        return Observations(self.record(), seen, self.num_examples, scores)


class _StoredWeights(Struct):
    crc32: int
    plan: Any
    parameters: list[_StoredLayer]
    samples: dict[str, list[Double]] = {}

    def read(self) -> Self:
        return self


def read_plan(path: PathLike) -> Recipe:
    return _parse(_content(path, "plan"), path, "plan", _StoredPlan)


def read_statistics(path: PathLike) -> Observations:
    return _parse(_content(path, "statistics"), path, "statistics", _StoredStatistics)


def noted_plan(metadata: Mapping[str, str]) -> tuple[Scheme, Ranges, Smoothing] | None:
    """How a model's metadata say that it was quantized. A damaged note counts as none."""
    with contextlib.suppress(ValueError):
        recipe = _parse(metadata.get(PLAN_KEY, ""), PLAN_KEY, "plan", _StoredPlan)
        return recipe.scheme, recipe.ranges, recipe.smoothing
    with contextlib.suppress(msgspec.DecodeError):  # A file of version 0.2 has only the ranges.
        ranges = msgspec.json.decode(metadata.get(RANGES_KEY, ""), type=dict[str, Bounds])
        _check_ranges(ranges)
        return (Scheme(), ranges, {}) if ranges else None
    return None


def _content(path: PathLike, kind: str) -> bytes:
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for a {kind} file")
    return content


def _parse(content: bytes | str, path: PathLike, kind: str, schema: type[_Schema[T]]) -> T:
    """What the JSON from `path` means, or a `ValueError` that says what is wrong with it."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not a metrix {kind} file: {error}") from None
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"metrix.{kind}":
        instead = f", but a {found!r:.40} file" if isinstance(found, str) else ""
        raise ValueError(f"{path} is not a metrix {kind} file{instead}")
    try:
        if (version := msgspec.convert(document, _StoredHeader).version) > VERSIONS[kind]:
            raise ValueError(
                f"{path} is a version {version} {kind} file, and this metrix reads up to version "
                f"{VERSIONS[kind]}; upgrade metrix"
            )
        # Version 1 has no checksum. Nor has a plan, since it may be edited by hand.
        if version > 1 and kind != "plan":
            _check(
                document.pop(_SEAL, None) == _crc32(document), "its contents fail their checksum"
            )
        return msgspec.convert(document, schema).read()
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise ValueError(f"{path} is a damaged {kind} file: {error}") from None


def header(kind: str) -> dict[str, Any]:
    return {"format": f"metrix.{kind}", "version": VERSIONS[kind]}


def plan_text(recipe: Recipe) -> str:
    """The plan's JSON, with a line for each layer."""
    head = header("plan") | {
        "method": recipe.method,
        "inputs": _encode_inputs(recipe.model.inputs),
        "tensors": recipe.tensors,
        "scheme": recipe.scheme.arguments(),
        "smoothing": recipe.smoothing,
        "parameters": list(map(_encode_layer, recipe.model.parameters)),
    }
    head |= {"gptq_version": recipe.scheme.gptq_version} if recipe.scheme.needs_examples else {}
    head |= {"directions": recipe.directions} if recipe.directions else {}
    head |= {"note": recipe.note} if recipe.note else {}
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(head[key])},\n" for key in head)
    pairs = zip(recipe.layers, recipe.model.layers, strict=True)
    choices = (_encode_choice(choice, layer, recipe.scheme) for choice, layer in pairs)
    layers = ",\n".join(f"    {json.dumps(each)}" for each in choices)
    return f'{{\n{fields}  "layers": [\n{layers}\n  ]\n}}\n'


def statistics_text(found: Observations) -> str:
    document = header("statistics") | {
        "num_examples": found.num_examples,
        "inputs": _encode_inputs(found.model.inputs),
        "layers": [_encode_layer(it) | {"obstacle": it.obstacle} for it in found.model.layers],
        "parameters": list(map(_encode_layer, found.model.parameters)),
        "mantissa_bits": MANTISSA_BITS,
        "tensors": {name: _encode_distribution(each) for name, each in found.tensors.items()},
        "metrics": {name: _encode_score(each) for name, each in found.scores.entries.items()},
        "metrics_error": found.scores.error,
        "metrics_state": found.scores.checkpoint(),
    }
    return _sealed(document)


def _sealed(document: dict[str, Any]) -> str:
    return json.dumps(document | {_SEAL: _crc32(document)}, separators=(",", ":"))


def _crc32(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document).encode())


def _encode_layer(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "type": layer.kind,
        "shape": layer.shape,
        "checksum": layer.checksum,
        "fingerprint": layer.fingerprint and layer.fingerprint._asdict(),
    }


def _encode_choice(choice: LayerPlan, layer: Layer, scheme: Scheme) -> dict[str, Any]:
    usual, own = scheme.arguments(), scheme.for_layer(choice.name).arguments()
    changes = {name: value for name, value in own.items() if value != usual[name]}
    detail: dict[str, Any] = (
        {"reason": choice.reason} if choice.reason is not None else {"range": choice.range}
    )
    detail |= {key: value for key, value in [("scheme", changes), ("note", choice.note)] if value}
    return {"name": choice.name, "precision": choice.precision} | detail | _encode_layer(layer)


def _encode_distribution(seen: Distribution) -> dict[str, Any]:
    pairs = zip(seen.lows.tolist(), seen.highs.tolist(), strict=True)
    return {
        "channels": [(low, high) if low <= high else None for low, high in pairs],
        "sums": seen.sums.tolist(),
        "zeros": seen.zeros,
        "non_finite": seen.non_finite,
        "bins": seen.bins.tolist(),
        "counts": seen.counts.tolist(),
    }


def _encode_score(entry: Entry) -> dict[str, Any]:
    values = np.asarray(entry.value, np.float64)
    numbers = [x if math.isfinite(x) else str(x) for x in values.ravel().tolist()]
    return {"shape": values.shape, "values": numbers, "weight": entry.weight}


def _encode_inputs(inputs: ModelInputs) -> dict[str, Any] | None:
    """The shapes and types of a batch; None if it holds more than tuples, lists and dicts."""

    def encode(node: ModelInputs) -> dict[str, Any]:
        if isinstance(node, jax.ShapeDtypeStruct) and node.dtype.name in _DTYPES:
            return {"shape": node.shape, "dtype": node.dtype.name}
        if type(node) in (tuple, list):
            return {type(node).__name__: list(map(encode, node))}
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {"dict": {key: encode(each) for key, each in node.items()}}
        is_finite = type(node) is float and math.isfinite(node)
        if node is None or type(node) in (bool, int, str) or is_finite:
            return {"value": node}
        raise NotImplementedError

    try:
        return encode(inputs)
    except NotImplementedError:
        return None


class WeightsFile(NamedTuple):
    """A safetensors file of a quantized model's packed weights, with its plan in the metadata.

    `parameters` describes the model's other arrays, such as its biases. In version 1, `samples` has
    a few float values of each of those, and of each layer's weight.
    """

    recipe: Recipe
    parameters: tuple[Layer, ...]
    samples: Mapping[str, Sequence[float]]
    arrays: Mapping[str, HostArray]

    def write(self, path: PathLike) -> None:
        safetensors = require("safetensors.numpy", extra="safetensors")
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        document = header("weights") | {
            "crc32": _arrays_crc32(arrays),
            "plan": json.loads(plan_text(self.recipe)),
            "parameters": list(map(_encode_layer, self.parameters)),
        }
        with replacing(path) as draft:
            draft.write_bytes(safetensors.save(arrays, {"metrix": _sealed(document)}))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, or raise a `ValueError` that says what is wrong with it."""
        safetensors = require("safetensors", extra="safetensors")
        Path(path).open("rb").close()  # Unlike safetensors, Python names a path it can't open.
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                text, names = (file.metadata() or {}).get("metrix", "{}"), file.keys()
                stored = _parse(text, path, "weights", _StoredWeights)
                arrays = {name: file.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            fault = f"{path} is cut short, or is not a metrix weights file: {error}"
            raise ValueError(fault) from None
        if stored.crc32 != _arrays_crc32(arrays):
            raise ValueError(f"{path} is a damaged weights file: its arrays fail their checksum")
        recipe = _parse(json.dumps(stored.plan), path, "plan", _StoredPlan)
        return cls(recipe, tuple(it.read() for it in stored.parameters), stored.samples, arrays)


def _arrays_crc32(arrays: Mapping[str, HostArray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), checksum))
    return checksum
