"""Runs an ONNX graph in onnxruntime, on batches of any size."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto

from metrix._engine.convert import from_torch
from metrix._models.base import LABEL_KEYS, Input, ModelInputs
from metrix._models.onnx import decoder, file
from metrix._util.messages import explaining
from metrix._util.telemetry import turn_off_telemetry

Feeds: TypeAlias = dict[str, NDArray[Any]]

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"
# Tokenizers and loaders put these in a batch whether or not a graph takes them.
_SPARE_KEYS = {"attention_mask", "position_ids", "token_type_ids", *LABEL_KEYS}


def find_provider(name: str) -> str:
    """The full name of an installed execution provider, which may be given as "cuda" or "cpu"."""
    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if str(name).lower() in (provider.lower(), provider.removesuffix(_SUFFIX).lower()):
            return provider
    raise ValueError(
        f'provider="{name}" is not available: this onnxruntime has {", ".join(available)}. Name '
        "one of those, or install a build that has it in this one's place, such as "
        "onnxruntime-gpu for CUDA"
    )


def load(
    source: ModelProto | Path, title: str, provider: str, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    """Load a model on `provider`, or raise where onnxruntime would fall back to the CPU."""
    if isinstance(source, ModelProto) and file.is_large(source):
        with file.scratch_folder() as folder:
            file.write(source, folder / "model.onnx")
            return load(folder / "model.onnx", title, provider, options)
    turn_off_telemetry()
    options.log_severity_level = 4  # Errors are raised as well as logged.
    content = str(source) if isinstance(source, Path) else source.SerializeToString()
    with explaining(f"onnxruntime can't load {title} on {provider}"):
        session = onnxruntime.InferenceSession(content, options, [provider], enable_fallback=False)
        if provider not in session.get_providers():
            raise ValueError("it did not start; check its device, its driver and its libraries")
    session.disable_fallback()
    return session


class Session:
    """A loaded model, which takes these `inputs`."""

    def __init__(
        self, source: ModelProto | Path, inputs: Sequence[Input], title: str, provider: str
    ) -> None:
        options = onnxruntime.SessionOptions()
        # Idle threads would spin, and slow whatever runs next: metrics, decoding, the other model.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = load(source, title, provider, options)
        self._names = [output.name for output in self._session.get_outputs()]
        self._inputs, self._title = inputs, title
        first = next((each for each in inputs if each.shape and not each.has_default), None)
        self._batch_size = first.shape[0] if first and first.shape else None
        self._first = first.name if first else ""
        self._batched = [
            each.name for each in inputs if (each.shape or ())[:1] == (self._batch_size,)
        ]

    def run(self, inputs: ModelInputs) -> dict[str, Any]:
        """The outputs for a batch, which is split or padded if the graph's batch size is fixed."""
        return {name: self._joined(name, parts) for name, parts in self._by_part(inputs).items()}

    def _by_part(self, inputs: ModelInputs) -> dict[str, list[tuple[int | None, Any]]]:
        """Each output's value for each part of the batch, with the part's count of real rows."""
        parts = [(rows, self._run(feeds)) for rows, feeds in self._parts(self._feeds(inputs))]
        return {name: [(rows, values[name]) for rows, values in parts] for name in self._names}

    def _run(self, feeds: Feeds) -> dict[str, Any]:
        with explaining(f"{self._title} failed on a batch"):
            values = zip(self._names, self._session.run(None, feeds), strict=True)
        # For an output that is also an input, old releases return a view that outlives its memory.
        return {name: feeds.get(name, value) for name, value in values}

    def _feeds(self, inputs: ModelInputs) -> Feeds:
        needed = [each for each in self._inputs if not each.has_default]
        if isinstance(inputs, Mapping):
            fed = [each for each in self._inputs if each.name in inputs or not each.has_default]
            values = [inputs[each.name] for each in fed if each.name in inputs]
            given = f"the names {', '.join(map(repr, inputs))}"
            unread = inputs.keys() - {each.name for each in fed} - _SPARE_KEYS
        else:
            values = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
            fed = list(self._inputs) if len(values) == len(self._inputs) else needed
            given, unread = f"{len(values)} array{'s' * (len(values) != 1)}", set()
        if unread or len(values) != len(fed):
            takes = ", ".join(map(str, fed))
            remedy = f"; leave out {', '.join(sorted(map(repr, unread)))}" * bool(unread)
            raise ValueError(f"{self._title} takes {takes}, but got {given}{remedy}")
        feeds = {each.name: self._fitted(x, each) for each, x in zip(fed, values, strict=True)}
        return feeds | decoder.made_up(self._inputs, feeds)

    def _fitted(self, value: Any, wanted: Input) -> NDArray[Any]:
        array = np.asarray(from_torch(value))
        problem = f"{self._title} takes {wanted}, but got {array.dtype} of shape {array.shape}"
        if (shape := wanted.shape) is not None:
            sizes = list(zip(shape, array.shape, strict=False))[wanted.name in self._batched :]
            if array.ndim != len(shape) or any(a not in (None, b) for a, b in sizes):
                raise ValueError(problem)
        with np.errstate(all="ignore"):
            fitted = np.asarray(array, wanted.dtype, order="C")
        if wanted.dtype.kind in "biu" and fitted is not array and (fitted != array).any():
            raise ValueError(f"{problem}, with values that {wanted.dtype} can't hold")
        return fitted

    def _parts(self, feeds: Feeds) -> Iterator[tuple[int | None, Feeds]]:
        """Each run's count of real rows, and its feeds. Padding repeats the last row."""
        if self._batch_size is None or (rows := len(feeds[self._first])) == self._batch_size:
            yield self._batch_size, feeds
            return
        if not rows:
            raise ValueError(f"{self._title} takes batches of {self._batch_size}, but got no rows")
        names = [name for name in self._batched if len(feeds.get(name, ())) == rows]
        for start in range(0, rows, self._batch_size):
            picked = np.minimum(np.arange(start, start + self._batch_size), rows - 1)
            yield min(self._batch_size, rows - start), feeds | {n: feeds[n][picked] for n in names}

    def _joined(self, name: str, parts: list[tuple[int | None, Any]]) -> Any:
        first = parts[0][1]
        if len(parts) == 1 and parts[0][0] == self._batch_size != 1:
            return first
        if np.shape(first)[:1] == (self._batch_size,):
            return np.concatenate([value[:rows] for rows, value in parts])
        if self._batch_size == 1:  # The graph has squeezed its batch axis away.
            return np.stack([value for _, value in parts])
        raise ValueError(
            f"{self._title}: output {name!r} has shape {np.shape(first)}, which is not one row per "
            f"example, so every batch must have exactly {self._batch_size} examples"
        )
