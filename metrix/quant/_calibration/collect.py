"""The calibration pass."""

from collections.abc import Iterable, Iterator

import numpy as np

from metrix._core.registry import MetricLike
from metrix._data.batch import Batch, BatchLike, even_rows, kept_rows, num_rows
from metrix._data.devices import Devices
from metrix._data.padding import position_mask
from metrix._data.tasks import Task, task_metrics
from metrix._models import ModelLike, Outputs
from metrix._models.function import shapes_of
from metrix._scoring.feeding import Scorer, check_read, default_metrics
from metrix._scoring.layers import FirstExamples
from metrix._scoring.logits import LogitCheck
from metrix._scoring.stream import Stream, task_of
from metrix._util.messages import warn
from metrix._util.text import listing
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.activations import Activations, added
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._calibration.float_scores import FloatScores
from metrix.quant._calibration.observations import (
    EXAMPLES_TO_CHECK,
    VALUES_FOR_GPTQ,
    Observations,
    larger_inputs,
)
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._layers import Layer
from metrix.quant._matching import ModelRecord

# Each batch size compiles the model anew. Masks may cause this many sizes, then only powers of two.
_MAX_SIZES = 3


def collect_statistics(
    model: ModelLike,
    batches: Iterable[BatchLike],
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
    task: Task | None = None,
) -> Statistics:
    """Run the float model once over `batches`, and summarize the input of each layer.

    A summary is each channel's extremes and moments, and a histogram. It has a fixed size,
    depends on the order of the batches only by the rounding of its sums, and leaves masked rows and
    padding out. The first batches are kept too, up to about a million values, for GPTQ and for
    `quantize_model`'s check.

    Args:
        model: a JAX callable or the path of an ONNX file.
        batches: each `(inputs, labels)`, a `metrix.Batch`, or inputs alone.
        metrics: what to score batches with labels by, as for `metrix.score`. A classifier gets
            top-1 and top-5 by default.
        max_examples: stop after exactly this many unmasked rows.
        devices: as for `metrix.score`. A batch that doesn't divide among them is not split.
        from_logits: as for `metrix.score`.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        task: as for `metrix.score`. Only the positions that it scores are summarized.

    Returns:
        The statistics, for `quantize_model` or `tune`.

    Raises:
        TypeError: if `model` is a PyTorch module, is already quantized, or can't be traced by JAX.
        ValueError: if there are no examples, or if `provider` is not available.

    Example:
        >>> import numpy as np
        >>> weight = np.eye(2, dtype="float32")
        >>> stats = collect_statistics(lambda x: x @ weight, [(np.float32([[-1, 3]]), [1])])
        >>> stats.range("weight", "minmax"), stats.metrics
        ((-1.0, 3.0), {'accuracy': 1.0})
    """
    source, check = as_quantizable(model, provider), LogitCheck(from_logits)
    task = task_of(batches, task, source.model)
    scorer = Scorer(metrics := task_metrics(metrics, task, from_logits))
    stream = Stream([source.model], task, devices, pad=False)
    examples = FirstExamples(EXAMPLES_TO_CHECK, VALUES_FOR_GPTQ)
    layers: tuple[Layer, ...] = ()
    totals: dict[str, Activations] = {}
    shapes = None

    def peek(batch: Batch) -> Outputs:
        return source.observe(batch.inputs, position_mask(batch))[0]

    read = stream.read(batches, peek, max_examples)
    for batch in _without_masked_rows(read):
        examples.offer(batch)
        batch = stream.spread(batch)
        outputs, seen = source.observe(batch.inputs, position_mask(batch))
        check.update(outputs, batch.mask, scorer.members)
        can_score = batch.labels is not None and (scorer.members or default_metrics(batch, outputs))
        if metrics is not None or can_score:
            scorer.update(batch, outputs)
        check_read(batch, scorer.members)
        layers, totals = layers or source.layers(batch.inputs), added(totals, seen)
        shapes = larger_inputs(shapes, shapes_of(batch.inputs))
    stream.finish("collect statistics from")
    check.finish()
    distributions = {name: Distribution.of(total) for name, total in totals.items()}
    _warn_of_non_finite(distributions)
    record, scores = ModelRecord(layers, source.parameters(shapes), shapes), FloatScores.of(scorer)
    found = Observations(record, distributions, stream.num_examples, scores, examples.batches)
    return Statistics(found)


def _without_masked_rows(batches: Iterable[Batch]) -> Iterator[Batch]:
    # Inside a model, examples may lie along any axis, so masked ones must not go in at all.
    sizes: set[int] = set()
    for batch in batches:
        kept = np.flatnonzero(kept_rows(batch))
        if len(kept) == num_rows(batch):
            yield batch
            continue
        while size := len(kept):
            if size not in sizes and len(sizes) >= _MAX_SIZES:
                size = 1 << (size.bit_length() - 1)
            sizes.add(size)
            yield even_rows(batch, kept[:size])
            kept = kept[size:]


def _warn_of_non_finite(distributions: dict[str, Distribution]) -> None:
    if names := [name for name, seen in distributions.items() if seen.non_finite]:
        count = sum(seen.non_finite for seen in distributions.values())
        warn(
            f"{count} non-finite values reached {listing(names)}; they are left out of the ranges, "
            "and `statistics.counts(layer)` counts them"
        )
