"""Runs a graph whose inner tensors have been made outputs, without filling the memory with them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data

from metrix._models import ModelInputs
from metrix._models.onnx import file
from metrix._models.onnx.session import Feeds, Session
from metrix.quant._onnx.graph import Graph

MAX_INNER_BYTES = 2**27
_ALIGNMENT = 64


class Observer(Session):
    """A session with inner tensors among its outputs. Those need not have one row per example."""

    # The last shapes of one example that were seen, and how many of those fit in a slice.
    _step: tuple[object, int | None] = (None, None)

    @classmethod
    def of(cls, graph: Graph, tensors: Iterable[str], provider: str) -> Self:
        """Load `graph` with these `tensors` as outputs too."""
        model = copy.deepcopy(graph.model)
        given = {value.name for value in model.graph.output}
        for tensor in dict.fromkeys(name for name in tensors if name not in given):
            model.graph.output.add(name=tensor)
        # By way of a file, the weights are never all in memory a second time.
        with file.scratch_folder() as folder:
            with (folder / "weights").open("wb") as weights:
                for name, values in graph.constants.items():
                    stored = numpy_helper.from_array(values, name)
                    if values.ndim > 1 and values.size and values.dtype == np.float32:
                        start, size = weights.tell(), weights.write(stored.raw_data)
                        set_external_data(stored, "weights", start, size)
                        stored.ClearField("raw_data")
                        weights.write(bytes(-size % _ALIGNMENT))
                    model.graph.initializer.append(stored)
            (path := folder / "model.onnx").write_bytes(model.SerializeToString())
            return cls(path, file.inputs(model, graph.title), graph.title, provider)

    def watch(self, inputs: ModelInputs, outputs: Sequence[str]) -> dict[str, list[Any]]:
        """Each tensor in parts, without padding. The model's own `outputs` have one part."""
        return {
            name: [self._joined(name, parts)]
            if name in outputs
            else [_unpadded(value, rows, self._batch_size) for rows, value in parts]
            for name, parts in self._by_part(inputs).items()
        }

    def slices(self, inputs: ModelInputs, outputs: Sequence[str]) -> Iterator[tuple[slice, Feeds]]:
        """The batch in slices whose inner tensors stay within `MAX_INNER_BYTES`."""
        feeds = self._feeds(inputs)
        rows = next((len(value) for value in feeds.values() if value.ndim), 0)

        def cut(part: slice) -> Feeds:
            return {n: x[part] if x.shape[:1] == (rows,) else x for n, x in feeds.items()}

        unit, shapes = self._batch_size or 1, [value.shape[1:] for value in feeds.values()]
        if rows > unit and shapes != self._step[0]:
            self._step = shapes, self._rows_that_fit(cut(slice(unit)), unit, outputs)
        step = self._step[1] or rows
        for part in [slice(i, i + step) for i in range(0, rows, step or 1)] or [slice(None)]:
            yield part, cut(part)

    def _rows_that_fit(self, sample: Feeds, rows: int, outputs: Sequence[str]) -> int | None:
        """How many rows fit in a slice, or None if the outputs don't have a row per example."""
        try:
            values = self._run(sample)
        except ValueError:
            return None
        if any(getattr(values[name], "shape", ())[:1] != (rows,) for name in outputs):
            return None
        size = sum(value.nbytes for value in values.values())
        # A power of two divides most batches evenly, and each new shape costs a compilation.
        return rows << max(0, int(MAX_INNER_BYTES // max(size, 1)).bit_length() - 1)


def _unpadded(x: NDArray[Any], rows: int | None, size: int | None) -> NDArray[Any]:
    """An inner tensor without the rows that padding added.

    Padding repeats the last example, so the axis of the examples is the one that ends in copies.
    If no axis does, the padding stays, which cannot widen a range.
    """
    if rows is None or size is None or rows == size:
        return x
    for axis, length in enumerate(x.shape):
        if length and length % size == 0:
            examples = np.split(x, size, axis)
            if np.allclose(examples[rows - 1], examples[-1], 1e-3, 1e-5, equal_nan=True):
                return np.concatenate(examples[:rows], axis)
    return x
