"""Runs two models over the same batches."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from metrix._core.base import EvalMetric
from metrix._models import Model, as_models
from metrix._scoring._batch import NO_EXAMPLES, Batch, kept_rows, overlooked, read_batches
from metrix._scoring._differences import Differences
from metrix._scoring._fidelity import Fidelity
from metrix._scoring._layers import LayerProbe, Sample
from metrix._scoring._outputs import copied, main_output, on_host
from metrix._scoring._report import Pair, Report
from metrix._scoring._stopwatch import PairedTimes, Stopwatch

_SAMPLE = 32  # Examples kept for the page's charts of layers.


def compare(
    baseline: Any,
    candidate: Any,
    batches: Iterable[Any],
    metrics: Any = None,
    *,
    max_examples: int | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
) -> Report:
    """Run both models over `batches` in one pass, and report how the candidate differs.

    >>> import numpy as np
    >>> batches = [(np.eye(4), np.arange(4))] * 25
    >>> report = compare(lambda x: x, lambda x: x * [1, 1, 1, 0], batches)
    >>> report.metrics["accuracy"].delta, report.verdict(max_drop=0.01)
    (-0.25, 'fail')

    Args:
        baseline: a model, as for `score`.
        candidate: another, with outputs of the same shape.
        batches: as for `score`. Without labels, the report is about outputs, size and speed.
        metrics: as for `score`.
        max_examples: stop after exactly this many unmasked rows.
        from_logits: whether the outputs are logits, for the KL divergence. By default they are,
            unless one of `metrics` reads them as probabilities.
        provider: the execution provider on which ONNX models run, such as "cuda".
    """
    models = as_models(baseline, candidate, provider=provider)
    # A quantized JAX model is always compiled, so the model that it is timed against must be too.
    has_int8 = any(model.source is not None for model in models)
    clocks = [Stopwatch(model.compiled() if has_int8 else model) for model in models]
    differences, sample = Differences(metrics), Sample(_SAMPLE)
    fidelity, times, num_examples = None, PairedTimes(), 0
    notes: dict[str, None] = {}
    for turn, batch in enumerate(read_batches(batches, max_examples)):
        if not (examples := int(kept_rows(batch).sum())):
            continue
        sample.offer(batch)
        batch, members, outputs = _judged_on_host(batch), differences.scorers[0].members, [None] * 2
        # They take turns to go first, since the second finds the inputs in the cache.
        for side in (turn % 2, 1 - turn % 2):
            outputs[side] = _needed(clocks[side](copied(batch.inputs), examples), members)
        times.add(*clocks)
        before, after = map(main_output, outputs)
        if before.shape != after.shape:
            raise ValueError(
                f"the baseline's outputs have shape {before.shape} and the candidate's "
                f"{after.shape}; wrap one of the models so that they agree"
            )
        differences.update(batch, outputs)
        fidelity = fidelity or Fidelity(differences.scorers[0].members, from_logits)
        fidelity.add(before, after, batch)
        notes |= dict.fromkeys(overlooked(batch, before.shape))
        num_examples += examples
    if fidelity is None:
        raise ValueError(f"there are no examples to compare on: {NO_EXAMPLES}")
    inputs = sample.batches[0].inputs
    return Report(
        metrics=differences.found(),
        num_examples=num_examples,
        agreement=fidelity.agreement,
        kl_divergence=fidelity.kl_divergence,
        snr_db=fidelity.snr_db,
        logit_snr_db=fidelity.logit_snr_db,
        speedup_is_significant=times.is_significant,
        examples_per_second=Pair(*(clock.examples_per_second() for clock in clocks)),
        warm_up_seconds=Pair(*(clock.warm_up_seconds for clock in clocks)),
        weight_bytes=Pair(*(model.weight_bytes(inputs) for model in models)),
        notes=(*notes, *fidelity.notes),
        _layers=_probe(models[0], models[1], sample),
    )


def _judged_on_host(batch: Batch) -> Batch:
    judged = jax.tree.map(on_host, vars(dataclasses.replace(batch, inputs=None)))
    return Batch(**judged | {"inputs": batch.inputs})


def _needed(outputs: Any, members: Sequence[EvalMetric]) -> Any:
    """The main output and those that a metric names, on the host."""
    names = [name for member in members for name in member.output_names or ()]
    main = on_host(main_output(outputs))
    if not (names and isinstance(outputs, Mapping)):
        return main
    named = {name: on_host(outputs[name]) for name in names if name in outputs}
    return {**dict.fromkeys(outputs), **named, "logits": main}


def _probe(baseline: Model, candidate: Model, sample: Sample) -> LayerProbe | None:
    # A quantized file knows its ranges, but not the model that it came from.
    source = candidate.source or baseline
    if candidate.ranges is None or source.ranges is not None:
        return None
    return LayerProbe(source, candidate.ranges, sample)
