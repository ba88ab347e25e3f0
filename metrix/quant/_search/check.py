"""Checks a newly quantized model against the float one, and finds the layers that ruin it."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from metrix._models import Model
from metrix._models.base import Forward
from metrix._scoring.batch import Batch
from metrix._scoring.distances import ScoreKind
from metrix._scoring.outputs import kept_positions
from metrix._util.messages import Message, Option, Wording, warn
from metrix._util.text import printable
from metrix._util.trees import is_array, ordered
from metrix._util.typing import Floats
from metrix.quant._kernels.formats import INT8
from metrix.quant._layers import Layer
from metrix.quant._matching import listing
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme

NOT_CHECKED = "Not checked against the float model; metrix.compare does that on your data."

# Below this signal-to-noise ratio, the error is about a third of the size of the outputs.
RUINED_DB = 10
# Most of a vocabulary is unlikely at any position, so that ratio misses harm to the likely words.
# Outputs this wide are also read as class scores. This KL divergence adds 10% to a perplexity.
RUINED_KL, _VOCABULARY = 0.1, 256
# Wide outputs need not be logits, so the divergence only counts if the noise is this high too.
_NOISY_DB = 20
_LEAST_PROBABILITY = 2.0**-24
_MAX_BLAMED = 3
# Evenly spaced rows of each batch's outputs are compared, until they hold about this many values.
_MAX_VALUES = 2**23


class Damage(NamedTuple):
    """How far a model's outputs are from the float model's. `severity` is over 1 for ruin."""

    snr_db: float
    kl_divergence: float | None
    severity: float

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, reference: Sequence[Floats], outputs: Sequence[Floats]) -> Self:
        """Both hold a matrix for each batch. Entries that are not finite in float don't count."""
        if [each.shape for each in outputs] != [each.shape for each in reference]:
            return cls(math.nan, None, 0)  # A detector may find another number of boxes.
        known = np.concatenate([each[np.isfinite(each)] for each in reference])
        if not known.size:
            return cls(math.nan, None, 0)
        errors = [(b - a)[np.isfinite(a)] for a, b in zip(reference, outputs, strict=True)]
        # An offset that all the outputs share would hide the noise, so little of it is signal.
        signal = max(known.var(), np.mean(known**2) / 100, math.ulp(0))
        noise = np.nan_to_num(np.mean(np.concatenate(errors) ** 2) / signal, nan=math.inf)
        snr_db, severity = float(-10 * np.log10(noise)), float(noise) * 10 ** (RUINED_DB / 10)
        if min(each.shape[1] for each in reference) < _VOCABULARY:
            return cls(snr_db, None, severity)
        if all(map(_is_distribution, reference)):
            reference, outputs = (list(map(_logarithms, each)) for each in (reference, outputs))
        rows = np.concatenate(list(map(_as_logits, reference, outputs)), axis=1)
        divergence, noise, signal = np.nan_to_num(rows.mean(axis=1), nan=math.inf)
        as_logits = min(divergence / RUINED_KL, noise / signal * 10 ** (_NOISY_DB / 10))
        return cls(snr_db, float(divergence), max(severity, float(as_logits)))

    def __str__(self) -> str:
        as_logits = f" (as logits, their KL divergence is {self.kl_divergence or 0:.2g})"
        return f"{self.snr_db:.1f} dB{'' if self.kl_divergence is None else as_logits}"


def _is_distribution(rows: Floats) -> bool:
    kind = ScoreKind()
    kind.add(rows)
    return kind.is_distribution


def _logarithms(probabilities: Floats) -> Floats:
    # A softmax in float16 rounds smaller probabilities to 0, which is no infinite error.
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))


def _as_logits(reference: Floats, outputs: Floats) -> Floats:
    """Each row's KL divergence, and the variance of its error and of its float values."""
    rows = np.isfinite(reference).any(axis=1)
    reference, outputs = reference[rows], outputs[rows]
    known = np.isfinite(reference)

    def log_softmax(logits: Floats) -> Floats:
        shifted = logits - logits.max(axis=1, keepdims=True, where=known, initial=-math.inf)
        logs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True, where=known))
        return logs

    before, after = log_softmax(reference), log_softmax(outputs)
    divergence = np.sum(np.exp(before) * (before - after), axis=1, where=known)
    noise, signal = (each.var(axis=1, where=known) for each in (before - after, before))
    return np.stack([divergence, noise, signal])


def check_outputs(
    source: Quantizable, quantized: Model, recipe: Recipe, sample: Sequence[Batch], examples: str
) -> str:
    """Warn if `quantized` is far from `source` on `sample`, and return a sentence on how close.

    `examples` says what the sample is.
    """
    reference = list(_outputs(source.compiled(), sample))
    if not any(np.isfinite(each).any() for each in reference):
        return NOT_CHECKED
    names = [layer.name for layer in recipe.layers if layer.reason is None]

    def damage_without(in_float: set[str], batches: int | None = None) -> Damage:
        trial = source.trial(recipe.in_float(in_float, "on trial").ranges)
        return Damage.of(reference[:batches], list(islice(_outputs(trial, sample), batches)))

    found = left = Damage.of(reference, list(_outputs(quantized, sample)))
    summary = f"On {examples}, the outputs' signal-to-noise ratio is {found}"
    # The search takes many trials, so it keeps to the first batch.
    worst = _worst_first(names, lambda group: damage_without(set(names) - set(group), 1).severity)
    blamed: set[str] = set()
    while left.severity > 1 and len(blamed) < min(len(names), _MAX_BLAMED):
        blamed.add(next(worst))
        left = damage_without(blamed)
    if blamed:
        layers = [it for it in source.layers(sample[0].inputs) if it.name in blamed]
        formats = " and ".join(dict.fromkeys(it.format(recipe.scheme).name for it in layers))
        cause = f"{formats} ruins {listing([it.name for it in layers])}. {summary}"
        cause += f", and {left} with {'them' if len(layers) > 1 else 'it'} in float. "
        warn(Message(printable(cause), *_remedy(source, recipe.scheme, layers)))
    return f"{summary}."


def _worst_first(names: list[str], severity: Callable[[list[str]], float]) -> Iterator[str]:
    """The layers by the harm that each does alone, without trying them all.

    A group does about as much harm as its members together, so the worst group is halved until it
    is one layer.
    """
    groups = [(0.0, names)]
    while groups:
        _, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(groups, (-severity(half), half))


def _remedy(source: Quantizable, scheme: Scheme, blamed: Sequence[Layer]) -> list[str | Option]:
    """The change that is most likely to help, of those that this backend can run."""
    last_resort: list[str | Option] = ["Layers can be kept in float with ", Option("ignore")]
    if scheme.activations and not scheme.dynamic and scheme.smooth is None:
        last_resort += [", and ranges chosen by another ", Option("method")]
    for advice, changed in _changes(scheme, blamed):
        try:
            source.with_scheme(changed)
        except ValueError:
            continue
        return ["The option most likely to help is ", advice, ". ", *last_resort]
    return last_resort


def _changes(scheme: Scheme, blamed: Sequence[Layer]) -> Iterator[tuple[str | Option, Scheme]]:
    """The schemes that may do better, the likeliest first, each with its option."""
    changed = functools.partial(dataclasses.replace, scheme)
    has_fixed_ranges = scheme.activations and not scheme.dynamic
    # Int8 has more significant bits than the 4-bit and float8 formats, so only these are coarse.
    coarse = [it for it in blamed if it.format(scheme).bits < 8 or not it.format(scheme).is_integer]
    narrow = [layer for layer in coarse if layer.format(scheme).bits < 8]
    if any(layer.is_table for layer in coarse):
        yield Option("embeddings", "int8"), changed(embeddings=INT8)
    if (
        narrow
        and min(scheme.block_size or math.inf, max(it.terms or math.inf for it in narrow)) > 32
    ):
        yield Option("block_size", 32), changed(block_size=32)
    if coarse and scheme.rounding != "gptq":
        advice = Wording('rounding="gptq", with statistics', "GPTQ rounding, from Python")
        yield advice, changed(rounding="gptq")
    if not coarse and scheme.smooth is None:
        # A fixed range must hold the largest token of all, so more has to move into the weights.
        strength = 0.8 if has_fixed_ranges else 0.5
        yield Message(Option("smooth", strength), ", with statistics"), changed(smooth=strength)
    if not coarse and has_fixed_ranges:
        yield Wording('method="dynamic"', "--method dynamic"), changed(dynamic=True)
    if scheme.activations:
        in_float = changed(activations=None, symmetric=False, dynamic=False)
        yield Wording("activations=None", "--activations none"), in_float
    if coarse:
        yield Option("weights", "int8"), changed(weights=INT8)


def _outputs(model: Forward, sample: Sequence[Batch]) -> Iterator[Floats]:
    """Rows of the logits, or else of the first float output. Under `jit` there are none."""
    for batch in sample:
        outputs = model(batch.inputs)
        outputs = outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs
        arrays = filter(is_array, jax.tree.leaves(ordered(outputs)))
        output = next((each for each in arrays if jnp.issubdtype(each.dtype, jnp.floating)), None)
        if output is not None and output.size and not isinstance(output, jax.core.Tracer):
            kept = kept_positions(np.asarray(output), batch.mask)
            rows = kept.reshape(-1, kept.shape[-1] if kept.ndim > 1 else 1)
            # An odd stride doesn't keep to the same positions of sequences of the usual lengths.
            stride = (rows.size * len(sample) // _MAX_VALUES) | 1
            yield rows[::stride].astype(np.float64)
