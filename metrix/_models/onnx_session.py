"""Runs an ONNX graph in onnxruntime, on batches of any size."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metrix._core.convert import from_torch
from metrix._util.extras import MissingExtraError, require

Feeds: TypeAlias = dict[str, NDArray[Any]]

MAX_INNER_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Input:
    """One of a graph's inputs. None stands for any size, or for a shape that is not declared."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else [str(size or "any") for size in self.shape]
        return f"{self.name!r} ({self.dtype}, {' x '.join(sizes) or 'a scalar'})"


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turns the errors of onnx and onnxruntime, which share no base class, into `ValueError`."""
    try:
        yield
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{what}: {' '.join(str(error).split())}") from error


class Session:
    """A loaded graph. `source` is a file's path or a serialized model."""

    def __init__(self, source: str | bytes, inputs: Sequence[Input], title: str) -> None:
        runtime = require("onnxruntime", extra="onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised as well as logged.
        # Idle threads would spin, and slow whatever runs next: metrics, decoding, the other model.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with explaining(f"onnxruntime can't load {title}"):
            self._session = runtime.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        self._names = [output.name for output in self._session.get_outputs()]
        self._inputs, self._title = inputs, title
        first = next((each for each in inputs if each.shape), None)
        self._fixed = first.shape[0] if first and first.shape else None
        self._batched = [each.name for each in inputs if (each.shape or ())[:1] == (self._fixed,)]
        self._step: tuple[object, int | None] = (None, None)  # For the last shapes seen.

    def run(self, inputs: Any, outputs: Sequence[str]) -> dict[str, Any]:
        """The `outputs` for a batch, which is split or padded if the graph's batch size is fixed.

        Other outputs of the graph are inner tensors, which need not have one row per example.
        They come back as a list, with an array for each part of the batch.
        """
        parts = [(rows, self._run(feeds)) for rows, feeds in self._parts(self._feeds(inputs))]
        results: dict[str, Any] = {}
        for index, name in enumerate(self._names):
            values = [(rows, values[index]) for rows, values in parts]
            if name in outputs:
                results[name] = self._joined(name, values)
            else:
                results[name] = [_unpadded(value, rows, self._fixed) for rows, value in values]
        return results

    def slices(self, inputs: Any, outputs: Sequence[str]) -> Iterator[tuple[slice, Feeds]]:
        """The batch in slices whose inner tensors stay within `MAX_INNER_BYTES`."""
        feeds = self._feeds(inputs)
        rows = next((len(value) for value in feeds.values() if value.ndim), 0)

        def cut(part: slice) -> Feeds:
            return {n: x[part] if x.shape[:1] == (rows,) else x for n, x in feeds.items()}

        unit, shapes = self._fixed or 1, [value.shape[1:] for value in feeds.values()]
        if rows > unit and shapes != self._step[0]:
            self._step = shapes, self._rows_that_fit(cut(slice(unit)), unit, outputs)
        step = self._step[1] or rows
        for part in [slice(i, i + step) for i in range(0, rows, step or 1)] or [slice(None)]:
            yield part, cut(part)

    def _rows_that_fit(self, sample: Feeds, rows: int, outputs: Sequence[str]) -> int | None:
        """None if the graph doesn't answer row by row, so that a batch must stay whole."""
        try:
            values = dict(zip(self._names, self._run(sample), strict=True))
        except ValueError:
            return None
        if any(getattr(values[name], "shape", ())[:1] != (rows,) for name in outputs):
            return None
        size = sum(value.nbytes for value in values.values())
        # A power of two divides most batches evenly, and each new shape costs a compilation.
        return rows << max(0, int(MAX_INNER_BYTES // max(size, 1)).bit_length() - 1)

    def _run(self, feeds: Feeds) -> Any:
        with explaining(f"{self._title} failed on a batch"):
            return self._session.run(None, feeds)

    def _feeds(self, inputs: Any) -> Feeds:
        if isinstance(inputs, Mapping):
            values = [inputs[each.name] for each in self._inputs if each.name in inputs]
            given = f"the names {', '.join(map(repr, inputs))}"
        else:
            values = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
            given = f"{len(values)} array{'s' * (len(values) != 1)}"
        if len(values) != len(self._inputs):
            raise ValueError(
                f"{self._title} takes {', '.join(map(str, self._inputs))}, but got {given}"
            )
        pairs = zip(self._inputs, values, strict=True)
        return {each.name: self._fitted(value, each) for each, value in pairs}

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
        if self._fixed is None or (rows := len(feeds[self._batched[0]])) == self._fixed:
            yield self._fixed, feeds
            return
        if not rows:
            raise ValueError(f"{self._title} takes batches of {self._fixed}, but got no rows")
        names = [name for name in self._batched if len(feeds[name]) == rows]
        for start in range(0, rows, self._fixed):
            picked = np.minimum(np.arange(start, start + self._fixed), rows - 1)
            yield min(self._fixed, rows - start), feeds | {n: feeds[n][picked] for n in names}

    def _joined(self, name: str, parts: list[tuple[int | None, Any]]) -> Any:
        first = parts[0][1]
        if len(parts) == 1 and parts[0][0] == self._fixed != 1:
            return first
        if np.shape(first)[:1] == (self._fixed,):
            return np.concatenate([value[:rows] for rows, value in parts])
        if self._fixed == 1:  # The graph has squeezed its batch axis away.
            return np.stack([value for _, value in parts])
        raise ValueError(
            f"{self._title}: output {name!r} has shape {np.shape(first)}, which is not one row per "
            f"example, so every batch must have exactly {self._fixed} examples"
        )


def _unpadded(x: NDArray[Any], rows: int | None, size: int | None) -> NDArray[Any]:
    """An inner tensor less its padding, whose copies show which axis holds the examples.

    If none does, the copies stay: they can't widen a range.
    """
    if rows is None or size is None or rows == size:
        return x
    for axis, length in enumerate(x.shape):
        if length and length % size == 0:
            examples = np.split(x, size, axis)
            if np.allclose(examples[rows - 1], examples[-1], 1e-3, 1e-5, equal_nan=True):
                return np.concatenate(examples[:rows], axis)
    return x
