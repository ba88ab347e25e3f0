"""Runs a baseline and its candidates on the same batches."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard, cast, overload

import numpy as np

from metrix._core.registry import MetricLike
from metrix._core.sync import gathered, merged
from metrix._data.batch import Batch, BatchLike, count_examples, with_host_labels
from metrix._data.devices import Devices
from metrix._data.outputs import main_output
from metrix._data.tasks import Task, task_metrics
from metrix._models import Model, ModelLike, Outputs, as_models
from metrix._models.recorded.model import Recorded
from metrix._scoring import provenance
from metrix._scoring.damage import Damage, Naming
from metrix._scoring.feeding import check_read, outputs_read, with_rows
from metrix._scoring.fidelity import Fidelity
from metrix._scoring.layers import FirstExamples, LayerErrors, Precompiled, layer_probes
from metrix._scoring.paired_metrics import Differences, Scored
from metrix._scoring.report.comparison import Comparison
from metrix._scoring.report.report import Pair, Report
from metrix._scoring.stopwatch import PairedTimes, RecordedTimes, Stopwatch
from metrix._scoring.stream import Stream, task_of
from metrix._statistics.verdict import candidate_interval
from metrix._util import checks
from metrix._util.processes import process_index
from metrix._util.trees import copied

_SAMPLE = 32  # This many examples are kept for the page's charts of layers.
_ESTIMATED = ("kl_divergence", "kl_median", "kl_p99", "kl_p999", "kl_max")


@overload
def compare(
    baseline: ModelLike,
    candidate: ModelLike,
    batches: Iterable[BatchLike] | None = None,
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
    sync: bool = False,
    task: Task | None = None,
) -> Report: ...


@overload
def compare(
    baseline: ModelLike,
    candidate: Mapping[str, ModelLike],
    batches: Iterable[BatchLike] | None = None,
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
    sync: bool = False,
    task: Task | None = None,
) -> Comparison: ...


def compare(
    baseline: ModelLike,
    candidate: ModelLike | Mapping[str, ModelLike],
    batches: Iterable[BatchLike] | None = None,
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
    sync: bool = False,
    task: Task | None = None,
) -> Report | Comparison:
    """Run the models over `batches` in one pass, and report how each candidate differs.

    Agreement, the KL divergence and the cosine follow a batch's mask and weights, and the metrics'
    `ignore_label`. Class scores and embeddings have the same shape, so without metrics or a `task`
    the report gives all three. With metrics, it gives the cosine only for `task="embedding"`. If
    the baseline's outputs all lie from 0 to 1 and don't sum to 1, as a sigmoid's do, there is no KL
    divergence unless you pass `from_logits=True`.

    The first call on each shape of batch may compile, and so doesn't count towards a model's speed.
    Pad text to a few lengths to have more batches timed. To find a Python function's size, metrix
    calls it once more, with tracers. If JAX can't trace it, and it doesn't refer to exactly one
    PyTorch module, state its size by `with_size`.

    Args:
        baseline: a model, as for `score`, or the path of the file that `record` wrote of one.
        candidate: another, with outputs of the same shape, or a dict of several by name. The
            baseline runs once for all of them.
        batches: as for `score`. Without labels, the report is about outputs, size and speed.
            They may be left out if the baseline is a record that holds the tokens.
        metrics: as for `score`.
        max_examples: stop after exactly this many unmasked rows.
        devices: as for `score`. All the models must then be JAX's.
        from_logits: whether the baseline's outputs are logits, for the KL divergence. By default
            a model's outputs are probabilities if every row is a distribution, and else logits.
        provider: the execution provider on which ONNX models run, such as "cuda".
        sync: as for `score`.
        task: "next_token" for a language model, as for `score`, or "embedding" for a model that
            is judged by the cosine of its outputs, which are averaged over each text's tokens.

    Returns:
        A `Report` with each metric's difference and its 95% interval, how closely the outputs
        agree, and both models' size and speed. Its `verdict` says whether a drop is acceptable.
        For a dict of candidates, a `Comparison`, which holds a `Report` for each.

    Raises:
        TypeError: as for `score`.
        ValueError: as for `score`, if the two models' outputs differ in shape, or if they
            contradict `from_logits`.

    >>> import numpy as np
    >>> batches = [(np.eye(4), np.arange(4))] * 25
    >>> report = compare(lambda x: x, lambda x: x * [1, 1, 1, 0], batches)
    >>> report.metrics["accuracy"].delta, report.verdict(max_drop=0.01)
    (-0.25, 'fail')
    """
    named = _by_name(candidate)
    models = as_models(baseline, *named.values(), provider=provider)
    task = task_of(batches, task, models[0])
    stream = Stream(models, task, devices, hashes=True)
    first = _Baseline(models, task_metrics(metrics, task, from_logits), from_logits, stream)
    others = {name: _Candidate(name, it, first) for name, it in zip(named, models[1:], strict=True)}
    clocks = first.clock, *(each.clock for each in others.values())
    read = stream.read(batches, clocks[first.record is not None].untimed, max_examples)
    for turn, batch in enumerate(map(stream.spread, read)):
        batch, waiting = with_host_labels(batch), list(others.values())
        # The first model to run pays for reading the inputs into the cache, so they take turns.
        early = {waiting[0]: waiting[0].run(batch)} if turn % 2 else {}
        expected = first.run(first.model, first.clock, batch)
        first.add(batch, expected)
        for each in waiting:
            each.add(batch, expected, early.pop(each) if early else each.run(batch))
    stream.finish("compare on", sync=checks.flag("sync", sync))
    if sync:
        first.scored.sync()
    reports = {name: each.report(sync) for name, each in others.items()}
    return Comparison(reports) if _is_several(candidate) else reports[""]


def _is_several(candidate: object) -> TypeGuard[Mapping[str, ModelLike]]:
    return isinstance(candidate, Mapping) and not callable(candidate)


def _by_name(candidate: ModelLike | Mapping[str, ModelLike]) -> Mapping[str, ModelLike]:
    if isinstance(candidate, list | tuple) and not callable(candidate):
        raise TypeError('several candidates go in a dict by name, such as {"int8": a, "int4": b}')
    if not _is_several(candidate):
        return {"": cast(ModelLike, candidate)}
    if not candidate or not all(isinstance(name, str) for name in candidate):
        raise ValueError(f"name one or more candidates by strings; got the keys {list(candidate)}")
    return candidate


class _Baseline:
    """The first of `models`, and all that its candidates share."""

    def __init__(
        self,
        models: Sequence[Model],
        metrics: MetricLike | None,
        from_logits: bool | None,
        stream: Stream,
    ) -> None:
        self.model, self.metrics = models[0], metrics
        self.from_logits, self.stream = from_logits, stream
        self.record = self.model if isinstance(self.model, Recorded) else None
        self._precompiled = next((it for it in models if isinstance(it, Precompiled)), None)
        self.clock = RecordedTimes(self.record) if self.record else self.clock_for(self.model)
        self.scored, self.sample = Scored(metrics), FirstExamples(_SAMPLE)
        if self.record:
            self.record.check_serves(with_rows(self.scored.scorer.members))

    def clock_for(self, model: Model) -> Stopwatch:
        return Stopwatch(self._precompiled.compile_alike(model) if self._precompiled else model)

    def run(self, model: Model, clock: Stopwatch, batch: Batch) -> Outputs:
        """Any model's outputs for the batch, as far as the metrics need them."""
        outputs = clock(copied(batch.inputs), count_examples(batch))
        return outputs_read(self.scored.scorer.members, outputs, are_new=model.gives_new_arrays)

    def add(self, batch: Batch, outputs: Outputs) -> None:
        self.sample.offer(batch)
        self.scored.update(batch, outputs)

    @functools.cached_property
    def weight_bytes(self) -> int | None:
        return self.model.reported_bytes(self.sample.batches[0].inputs)

    @functools.cached_property
    def provenance(self) -> dict[str, str]:
        if self.record is None:
            return {"baseline": provenance.of_model(self.model)}
        then = self.record.header.provenance
        versions = {} if self.record.original else {"recorded with": then["versions"]}
        return {"baseline": then["baseline"], **versions}


class _Candidate:
    """One model's differences from the baseline, as they build up."""

    def __init__(self, name: str, model: Model, baseline: _Baseline) -> None:
        self._name, self._model, self._baseline = name, model, baseline
        self.clock, self._times = baseline.clock_for(model), PairedTimes()
        self._differences = Differences(baseline.scored, baseline.metrics)
        self._damage = Damage(is_text=baseline.stream.task == "next_token")

    def run(self, batch: Batch) -> Outputs:
        return self._baseline.run(self._model, self.clock, batch)

    def add(self, batch: Batch, expected: Outputs, outputs: Outputs) -> None:
        before, after = main_output(expected).shape, main_output(outputs).shape
        if before != after:
            whose = f"those of {self._name!r}" if self._name else "the candidate's"
            remedy = "wrap one of the models so that they agree"
            if self._baseline.stream.task == "next_token" and before[:-1] == after[:-1]:
                remedy = "if one vocabulary is only padded, cut that model's logits to the other's"
            raise ValueError(
                f"the baseline's outputs have shape {before} and {whose} {after}; {remedy}"
            )
        baseline = self._baseline
        self._times.add(baseline.clock, self.clock)
        self._differences.update(batch, outputs)
        sketch = baseline.record.sketch(batch.inputs) if baseline.record else None
        if found := self._fidelity.add(main_output(expected), main_output(outputs), batch, sketch):
            self._damage.add(batch, baseline.stream.first_index, found)
        members = baseline.scored.scorer.members
        check_read(batch, members, has_figures=True, has_losses=found is not None)

    def report(self, sync: bool) -> Report:
        baseline, stream = self._baseline, self._baseline.stream
        clocks = baseline.clock, self.clock
        decode = stream.tokenizer.decode if stream.tokenizer else None
        speeds = [(clock.examples_per_second(), clock.warm_up_seconds) for clock in clocks]
        fidelity, damage, times = self._fidelity, self._damage, self._times
        damage.finish(Naming(decode, stream.example_name), process_index() if sync else 0)
        if sync:
            self._differences.sync()
            fidelity, damage, times = merged(fidelity), merged(damage), merged(times)
            speeds = np.mean(gathered(speeds), axis=0).tolist()
        figures, (rates, warm_ups) = fidelity.differences(), zip(*speeds, strict=True)
        is_estimated = baseline.record is not None and baseline.record.header.vocabulary
        values = {name: each.candidate for name, each in figures.items()}
        inputs = baseline.sample.batches[0].inputs
        return Report(
            metrics=self._differences.found(),
            num_examples=stream.num_examples,
            agreement=values.get("agreement"),
            kl_divergence=values.get("kl_divergence"),
            snr_db=fidelity.snr_db,
            logit_snr_db=fidelity.logit_snr_db,
            speedup_is_significant=times.is_significant,
            examples_per_second=Pair(*rates),
            warm_up_seconds=Pair(*warm_ups),
            weight_bytes=Pair(baseline.weight_bytes, self._model.reported_bytes(inputs)),
            notes=(*stream.notes, *baseline.model.notes, *self._model.notes, *fidelity.notes),
            kl_median=fidelity.divergence_at(0.5),
            kl_p99=fidelity.divergence_at(0.99),
            cosine=values.get("cosine"),
            intervals={name: candidate_interval(each) for name, each in figures.items()},
            num_tokens=fidelity.num_positions if stream.task == "next_token" else None,
            kl_p999=fidelity.divergence_at(0.999),
            kl_max=fidelity.divergence_at(1),
            estimates=_ESTIMATED if is_estimated else (),
            flips=damage.flips.mean if damage.flips.count else None,
            probability_change=damage.change.mean if damage.change.count else None,
            loss_unit=damage.unit,
            worst=tuple(damage.examples),
            worst_tokens=tuple(damage.tokens),
            loss_by=damage.slices(),
            provenance={
                **baseline.provenance,
                "candidate": provenance.of_model(self._model),
                "data": stream.provenance,
                "versions": provenance.versions(),
            },
            _figures=figures,
            _layers=self._probe(),
        )

    @functools.cached_property
    def _fidelity(self) -> Fidelity:
        """It is made on first use, since the first batch may decide which metrics there are."""
        baseline = self._baseline
        return Fidelity(baseline.scored.scorer.members, baseline.from_logits, baseline.stream.task)

    def _probe(self) -> LayerErrors | None:
        first = self._baseline
        given = (first.record and first.record.original) or first.model, first.sample
        return next(filter(None, (probe(self._model, *given) for probe in layer_probes)), None)
