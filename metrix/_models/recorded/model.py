"""A record as a model. It gives the outputs of whichever batch it replayed last."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from metrix._core.base import EvalMetric
from metrix._data.batch import Batch, num_rows
from metrix._data.outputs import on_host
from metrix._data.source import digest
from metrix._models.base import Model, ModelInputs, Outputs
from metrix._models.recorded.sketch import TOP, Sketch
from metrix._util.trees import is_array
from metrix._util.typing import HostArray
from metrix.inputs import Classes

SUFFIX = ".metrix"
_COLUMNS = ("labels", "mask", "weight", "group", "cluster")
_INPUT = "inputs/"
_ESTIMATES = (
    "The figures of the KL divergence are estimates, from a sample of the baseline's logits."
)
_SKETCHED = {"hit", "predicted", "rank", "label_log_probability", "confidence"}


def tokens_of(batch: Batch) -> dict[str, HostArray]:
    """The arrays from which a batch can be made again, if its inputs are token ids. Else none."""
    inputs = batch.inputs if isinstance(batch.inputs, Mapping) else {"": batch.inputs}
    columns = {name: x for name in _COLUMNS if (x := getattr(batch, name)) is not None}
    if not all(map(is_array, (*inputs.values(), *columns.values()))):
        return {}
    arrays = {_INPUT + name: x for name, x in inputs.items()}
    if any(len(x.shape) != 2 or on_host(x).dtype.kind not in "bi" for x in arrays.values()):
        return {}
    arrays = {name: on_host(x) for name, x in (arrays | columns).items()}
    return {} if any(x.dtype.hasobject for x in arrays.values()) else arrays


def sketch_serves(metric: EvalMetric) -> bool:
    """Whether a sketch holds all that the metric reads of a vocabulary."""
    inputs, inner = getattr(metric, "inputs", None), getattr(metric, "_innermost", metric)
    uses = set(inputs.uses) if isinstance(inputs, Classes) else {"scores"}
    return uses <= _SKETCHED and ("rank" not in uses or getattr(inner, "top_k", TOP + 1) <= TOP)


class Recorded(Model):
    """It serves only as a baseline.

    Attributes:
        header: what the file says of itself.
        original: the model that was recorded, if it is at hand.
    """

    gives_new_arrays = True

    def __init__(self, path: Path, title: str, original: Model | None = None) -> None:
        from metrix._models.recorded import file

        self.files, self.title, self.header = [path], title, file.read_header(path)
        self._read, self.original = file.read_batches, original
        self.predicts_tokens = self.header.task == "next_token"
        self._latest: dict[str, HostArray] = {}

    def check_serves(self, metrics: Iterable[EvalMetric]) -> None:
        """Raise for a metric that reads more of a vocabulary than a sketch holds."""
        for metric in metrics if self.header.vocabulary else ():
            if not sketch_serves(metric):
                raise ValueError(
                    f"{metric.name} needs more than a record holds, which is the label and the "
                    f"{TOP} likeliest tokens; compare with the baseline itself"
                )

    @property
    def data(self) -> str:
        """What was recorded, without its hash."""
        return self.header.provenance["data"].rpartition("; ")[0]

    def replay(self, given: Iterable[Batch] | None) -> Iterator[Batch]:
        """The recorded batches, or else the `given` ones, which must be the same."""
        stored = self._read(self.files[0], self.header.num_batches)
        if given is None and not self.header.has_inputs:
            raise ValueError(f"{self.title} holds no inputs; pass the batches that were recorded")
        pairs = (
            ((x, _batch(x)) for x in stored)
            if given is None
            else itertools.zip_longest(stored, given)
        )
        for number, (arrays, batch) in enumerate(pairs, 1):
            if given is not None and not (
                arrays and batch and digest(batch) == bytes(arrays["digest"])
            ):
                raise ValueError(
                    f"batch {number} is not the one that {self.title} recorded, from "
                    f"{self.data}; give the same examples, in the same order and batches, or "
                    "record the baseline again"
                )
            self._latest = arrays
            yield batch

    def __call__(self, inputs: ModelInputs) -> Outputs:
        if not self._latest:
            raise TypeError(f"{self.title} is a record, which serves only as compare's baseline")
        if sketch := self.sketch(inputs):
            scores = sketch.as_logits(self.header.vocabulary or 0)
            scores = np.exp(scores) if self._latest.get("is_softmax") else scores
            return scores.reshape(-1, scores.shape[-1]) if self._latest.get("is_flat") else scores
        outputs = self._latest["outputs"]
        # The last batch may have been cut short since. Its outputs may be flattened.
        return outputs[: len(outputs) * num_rows(Batch(inputs)) // int(self._latest["rows"])]

    def sketch(self, inputs: ModelInputs) -> Sketch | None:
        if not self.header.vocabulary:
            return None
        return Sketch(*(self._latest[name][: num_rows(Batch(inputs))] for name in Sketch._fields))

    @property
    def seconds(self) -> float:
        """How long the model took for the latest batch, or NaN if it may have compiled."""
        return float(self._latest["seconds"])

    @property
    def skipped_rows(self) -> int:
        """How many rows came just before the latest batch, in batches that were wholly masked."""
        return int(self._latest.get("skipped_rows", 0))

    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        return self.header.weight_bytes

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.header.notes, *[_ESTIMATES] * bool(self.header.vocabulary))


def _batch(arrays: Mapping[str, HostArray]) -> Batch:
    inputs = {name.removeprefix(_INPUT): x for name, x in arrays.items() if name.startswith(_INPUT)}
    columns = {name: arrays[name] for name in _COLUMNS if name in arrays}
    return Batch(inputs.get("", inputs), **columns)
