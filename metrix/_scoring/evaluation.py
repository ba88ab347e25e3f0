"""Scores one model on batches, on one device or several."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._core.registry import MetricLike
from metrix._engine.convert import from_torch
from metrix._models import ModelLike, Outputs, as_model
from metrix._scoring.batch import (
    NO_EXAMPLES,
    Batch,
    BatchLike,
    even_rows,
    kept_rows,
    num_rows,
    overlooked,
    with_host_labels,
)
from metrix._scoring.scorer import Scorer, check_read
from metrix._scoring.stopwatch import Stopwatch
from metrix._scoring.tasks import Task, task_batches, task_metrics
from metrix._util.text import number, printable, rate, table
from metrix._util.trees import copied, is_array, map_in_order
from metrix._util.typing import ArrayLike, Value

Devices: TypeAlias = int | Sequence[jax.Device]


@dataclasses.dataclass(frozen=True)
class Score:
    """The result of `score`. It prints as a table.

    Attributes:
        metrics: `{name: value}`; empty without labels.
        num_examples: the rows that were scored. Masked ones don't count.
        examples_per_second: of the model alone, less compilation and data loading.
        notes: what else a reader should know, such as that int8 can overflow on this processor.

    >>> score(lambda x: x, [(np.eye(2), np.array([0, 0]))]).metrics["accuracy"]
    0.5
    """

    metrics: dict[str, Value]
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
    model: ModelLike,
    batches: Iterable[BatchLike],
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    provider: str | None = None,
    task: Task | None = None,
) -> Score:
    """Run `model` over `batches`, and judge its outputs by `metrics`.

    Args:
        model: a callable from one batch of inputs to outputs, a PyTorch module, or the path of an
            ONNX file. Of several outputs, "logits" or else the first is scored.
        batches: each `(inputs, labels)`, a `Batch`, or inputs alone. If the outputs are by token,
            the padding that an `attention_mask` among the inputs marks is left out.
        metrics: anything that `create` takes; instances are copied, and left as they are. By
            default top-1 and, with more than five classes, top-5.
        max_examples: stop after exactly this many unmasked rows.
        devices: split each batch's rows over these devices, or over this many local ones.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        task: "next_token" scores a language model: each position's label is the token after it,
            and the default metric is perplexity. With "embedding" there is no default metric.

    Returns:
        A `Score` with each metric's value, the number of examples and the model's speed.

    Raises:
        TypeError: if `model` can't be called, or `batches` is no iterable of batches.
        ValueError: if there are no examples, or the labels don't fit the outputs and the metrics.

    >>> result = score(lambda x: x, [(np.eye(4), np.array([0, 1, 2, 0]))])
    >>> result.metrics, result.num_examples
    ({'accuracy': 0.75}, 4)
    """
    source, scorer = as_model(model, provider), Scorer(task_metrics(metrics, task))
    mesh = None if devices is None else _mesh_of(devices)
    if mesh is not None and not source.takes_devices:
        raise ValueError(
            "devices= is for JAX models; a PyTorch module runs where its weights lie, and an "
            "ONNX file where provider= says"
        )
    run, num_examples = Stopwatch(source), 0
    notes: dict[str, None] = {}

    def placed(batch: Batch) -> Batch:
        return batch if mesh is None else _spread(batch, mesh)

    def peek(batch: Batch) -> Outputs:
        return run.untimed(copied(placed(batch).inputs))

    for batch in task_batches(batches, task, peek, [source], max_examples):
        if examples := int(kept_rows(batch).sum()):
            batch = placed(batch)
            scorer.update(batch, run(batch.inputs, examples))
            check_read(batch, scorer.members)
            if batch.cluster is not None:
                raise TypeError("cluster= bears on intervals, which only compare has; leave it out")
            notes |= dict.fromkeys(overlooked(batch))
            num_examples += examples
    if not num_examples:
        raise ValueError(f"there are no examples to score: {NO_EXAMPLES}")
    return Score(scorer.values(), num_examples, run.examples_per_second(), (*notes, *source.notes))


def _mesh_of(devices: Devices) -> Mesh:
    """A mesh of these devices, or of this many of the local ones."""
    local = jax.local_devices()
    if isinstance(devices, int) and not isinstance(devices, bool) and 0 < devices <= len(local):
        devices = local[:devices]
    if not (
        isinstance(devices, Sequence | np.ndarray)
        and all(isinstance(each, jax.Device) for each in devices)
        and 0 < len(devices) == len(set(devices))
    ):
        raise ValueError(
            "devices must be a list of distinct devices, such as jax.local_devices(), or a number "
            f"from 1 to {len(local)}; got {devices!r}"
        )
    return Mesh(np.array(devices), ("rows",))


def _spread(batch: Batch, mesh: Mesh) -> Batch:
    """The batch with its inputs split by rows, after masked rows have evened out the shares."""
    if num_rows(batch) % mesh.size:
        batch = even_rows(batch, np.arange(num_rows(batch)), mesh.size)
    rows = num_rows(batch)

    def place(leaf: ArrayLike) -> ArrayLike:
        if not is_array(leaf):
            return leaf
        split = PartitionSpec("rows") if leaf.shape[:1] == (rows,) else PartitionSpec()
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(from_torch(leaf))
        return jax.device_put(array, NamedSharding(mesh, split))

    # Labels go to the host, because an array on one device can't meet outputs on several.
    return dataclasses.replace(with_host_labels(batch), inputs=map_in_order(place, batch.inputs))
