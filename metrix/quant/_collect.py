"""The calibration pass."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from metrix._models import Activations, Layer, as_model
from metrix._models.signature import shapes_of
from metrix._scoring._batch import NO_EXAMPLES, Batch, kept_rows, num_rows, read_batches, take_rows
from metrix._scoring._scorer import Scorer, default_metrics
from metrix.quant._distribution import Distribution
from metrix.quant._float_scores import FloatScores
from metrix.quant._matching import listing
from metrix.quant._statistics import Statistics, larger_inputs

# Each batch size compiles the model anew. Masks may add this many, and then only powers of two.
_MAX_SIZES = 3


def collect_statistics(
    model: Any, batches: Iterable[Any], metrics: Any = None, *, max_examples: int | None = None
) -> Statistics:
    """Run the float model once over `batches`, and summarize the input of each layer.

    `model` is a JAX callable or the path of an ONNX file. Batches with labels are also scored, by
    `metrics` or, for a classifier, by top-1 and top-5. Memory does not grow with the number of
    batches, their order does not matter, and masked rows are left out. `max_examples` stops after
    exactly that many.
    """
    source, scorer = as_model(model), Scorer(metrics)
    layers: tuple[Layer, ...] = ()
    totals: dict[str, Activations] = {}
    num_examples, shapes = 0, None
    for batch in _without_masked_rows(read_batches(batches, max_examples)):
        outputs, seen = source.observe(batch.inputs, _position_mask(batch))
        can_score = batch.labels is not None and (scorer.members or default_metrics(batch, outputs))
        if metrics is not None or can_score:
            scorer.update(batch, outputs)
        if num_examples:
            totals = {name: _add(name, total, seen.get(name)) for name, total in totals.items()}
        else:
            layers, totals = source.layers(batch.inputs), seen
        # Otherwise batches would queue up in memory, and a loader might overwrite one unread.
        jax.block_until_ready(totals)
        num_examples += num_rows(batch)
        shapes = larger_inputs(shapes, shapes_of(batch.inputs))
    if not num_examples:
        raise ValueError(f"there are no examples to collect statistics from: {NO_EXAMPLES}")
    distributions = {name: Distribution.of(total) for name, total in totals.items()}
    _warn_of_non_finite(distributions)
    return Statistics(layers, distributions, num_examples, FloatScores.of(scorer), shapes)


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
            yield take_rows(batch, kept[:size])
            kept = kept[size:]


def _position_mask(batch: Batch) -> Any:
    """The mask, if it tells positions within examples apart."""
    if np.ndim(batch.mask) < 2:
        return None
    mask = np.asarray(batch.mask) != 0
    return np.broadcast_to(mask, (num_rows(batch), *mask.shape[1:]))


_merge = jax.jit(Activations.merge)


def _add(name: str, total: Activations, seen: Activations | None) -> Activations:
    if seen is None:
        return total
    if (before := len(total.channels.low)) != (now := len(seen.channels.low)):
        raise ValueError(
            f"the input of {name!r} had {before} channels, and now has {now}; "
            "pad the batches to one shape"
        )
    merged: Activations = _merge(total, seen)
    return merged


def _warn_of_non_finite(distributions: dict[str, Distribution]) -> None:
    if names := [name for name, seen in distributions.items() if seen.non_finite]:
        count = sum(seen.non_finite for seen in distributions.values())
        warnings.warn(
            f"{count} non-finite values reached {listing(names)}; they are left out of the "
            "ranges, and `statistics.counts(layer)` counts them",
            RuntimeWarning,
            stacklevel=3,
        )
