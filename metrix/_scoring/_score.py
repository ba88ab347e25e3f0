"""Runs one model over batches."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from metrix._models import as_model
from metrix._scoring._batch import NO_EXAMPLES, kept_rows, overlooked, read_batches
from metrix._scoring._devices import Devices, mesh_of, spread
from metrix._scoring._format import number, rate
from metrix._scoring._scorer import Scorer
from metrix._scoring._stopwatch import Stopwatch
from metrix._util.text import printable, table


@dataclasses.dataclass(frozen=True)
class Score:
    """What `score` found.

    Attributes:
        metrics: `{name: value}`; empty without labels.
        num_examples: the rows that were scored. Masked ones don't count.
        examples_per_second: of the model alone, less compilation and data loading.
        notes: what else a reader should know, such as that padding was counted.
    """

    metrics: dict[str, Any]
    num_examples: int
    examples_per_second: float
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [(name, number(it)) for name, it in self.metrics.items()]
        rows.append(("examples", f"{self.num_examples:,}"))
        if math.isfinite(self.examples_per_second):
            rows.append(("examples/s", rate(self.examples_per_second)))
        return "\n\n".join([table(rows), *map(printable, self.notes)])


def score(
    model: Any,
    batches: Iterable[Any],
    metrics: Any = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    provider: str | None = None,
) -> Score:
    """Run `model` over `batches`, and judge its outputs by `metrics`.

    >>> import numpy as np
    >>> result = score(lambda x: x, [(np.eye(4), np.array([0, 1, 2, 0]))])
    >>> result.metrics, result.num_examples
    ({'accuracy': 0.75}, 4)

    Args:
        model: a callable from one batch of inputs to outputs, or the path of an ONNX file. Of
            several outputs, "logits" or else the first is scored.
        batches: each `(inputs, labels)`, a `Batch`, or inputs alone.
        metrics: anything that `create` takes; instances are copied, and left as they are. By
            default top-1 and, with more than five classes, top-5.
        max_examples: stop after exactly this many unmasked rows.
        devices: split each batch's rows over these devices, or over this many local ones.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
    """
    source, scorer = as_model(model, provider), Scorer(metrics)
    mesh = None if devices is None else mesh_of(devices)
    if mesh is not None and not source.takes_devices:
        raise ValueError("devices= is for JAX models; an ONNX file runs where provider= says")
    run, num_examples = Stopwatch(source), 0
    notes: dict[str, None] = {}
    for batch in read_batches(batches, max_examples):
        if examples := int(kept_rows(batch).sum()):
            placed = batch if mesh is None else spread(batch, mesh)
            scorer.update(placed, run(placed.inputs, examples))
            # A metric that ignores a label leaves padding out by itself.
            counts_all = all(getattr(x, "ignore_label", None) is None for x in scorer.members)
            judged_shape = tuple(getattr(batch.labels, "shape", ())) if counts_all else ()
            notes |= dict.fromkeys(overlooked(batch, judged_shape))
            num_examples += examples
    if not num_examples:
        raise ValueError(f"there are no examples to score: {NO_EXAMPLES}")
    return Score(scorer.values(), num_examples, run.examples_per_second(), tuple(notes))
