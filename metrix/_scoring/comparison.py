"""Compares two models on the same batches."""

from collections.abc import Iterable, Mapping, Sequence

from metrix._core.base import EvalMetric
from metrix._core.registry import MetricLike
from metrix._models import ModelLike, Outputs, as_models
from metrix._scoring.batch import (
    NO_EXAMPLES,
    BatchLike,
    kept_rows,
    overlooked,
    read_batches,
    with_host_labels,
)
from metrix._scoring.differences import Differences
from metrix._scoring.fidelity import Fidelity
from metrix._scoring.layers import LayerProbe, Sample
from metrix._scoring.outputs import copied, main_output, on_host
from metrix._scoring.report import Pair, Report
from metrix._scoring.stopwatch import PairedTimes, Stopwatch

_SAMPLE = 32  # This many examples are kept for the page's charts of layers.


def compare(
    baseline: ModelLike,
    candidate: ModelLike,
    batches: Iterable[BatchLike],
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
) -> Report:
    """Run both models over `batches` in one pass, and report how the candidate differs.

    Args:
        baseline: a model, as for `score`.
        candidate: another, with outputs of the same shape.
        batches: as for `score`. Without labels, the report is about outputs, size and speed.
        metrics: as for `score`.
        max_examples: stop after exactly this many unmasked rows.
        from_logits: whether the outputs are logits, for the KL divergence. By default they are,
            unless one of `metrics` reads them as probabilities.
        provider: the execution provider on which ONNX models run, such as "cuda".

    Returns:
        A `Report` with each metric's difference and its 95% interval, how closely the outputs
        agree, and both models' size and speed. Its `verdict` says whether a drop is acceptable.

    Raises:
        TypeError: as for `score`.
        ValueError: as for `score`, and if the two models' outputs differ in shape.

    >>> import numpy as np
    >>> batches = [(np.eye(4), np.arange(4))] * 25
    >>> report = compare(lambda x: x, lambda x: x * [1, 1, 1, 0], batches)
    >>> report.metrics["accuracy"].delta, report.verdict(max_drop=0.01)
    (-0.25, 'fail')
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
        batch, outputs = with_host_labels(batch), [None] * 2
        sample.offer(batch)
        # They take turns to go first, since the second finds the inputs in the cache.
        for side in (turn % 2, 1 - turn % 2):
            outputs[side] = _needed(
                clocks[side](copied(batch.inputs), examples), differences.members
            )
        times.add(*clocks)
        before, after = map(main_output, outputs)
        if before.shape != after.shape:
            raise ValueError(
                f"the baseline's outputs have shape {before.shape} and the candidate's "
                f"{after.shape}; wrap one of the models so that they agree"
            )
        differences.update(batch, outputs)
        fidelity = fidelity or Fidelity(differences.members, from_logits)
        fidelity.add(before, after, batch)
        notes |= dict.fromkeys(overlooked(batch, before.shape))
        num_examples += examples
    if fidelity is None:
        raise ValueError(f"there are no examples to compare on: {NO_EXAMPLES}")
    inputs = sample.batches[0].inputs
    # A quantized file holds its ranges but not its float model, so the baseline stands in for that.
    source, ranges, probe = models[1].source or models[0], models[1].ranges, None
    if ranges is not None and source.ranges is None:
        probe = LayerProbe(source, ranges, sample, differences.members, from_logits)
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
        _layers=probe,
    )


def _needed(outputs: Outputs, members: Sequence[EvalMetric]) -> Outputs:
    """The main output and those that a metric picks by name, on the host."""
    main = on_host(main_output(outputs))
    if not isinstance(outputs, Mapping):
        return main
    names = {name for member in members for name in member._outputs_among(outputs) or ()}
    named = {name: on_host(outputs[name]) if name in names else None for name in outputs}
    return named | {"logits": main}
