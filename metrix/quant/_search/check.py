"""Checks a newly quantized model against the float one, and finds the layers that ruin it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metrix._data.batch import Batch
from metrix._data.outputs import kept_positions
from metrix._models import Model
from metrix._models.base import Forward
from metrix._scoring.distances import Noise, ScoreKind, centred, divergences
from metrix._util import progress
from metrix._util.messages import warn
from metrix._util.text import listing, printable
from metrix._util.trees import is_array, ordered
from metrix._util.typing import Floats
from metrix.quant._kernels.formats import INT8
from metrix.quant._layers import Layer
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.errors import LocalErrors

NOT_CHECKED = "Not checked against the float model; metrix.compare does that on your data."

# Below this signal-to-noise ratio, the error is about a third of the size of the outputs.
RUINED_DB = 10
# Most of a vocabulary is unlikely at any position, so that ratio misses harm to the likely words.
# Outputs this wide are therefore also read as class scores.
_VOCABULARY = 256
# The first KL divergence adds 10% to a perplexity. The second is for one answer to each example,
# where errors don't add up along a sequence.
_RUINED_KL_BY_TOKEN, _RUINED_KL_BY_EXAMPLE = 0.1, 0.3
# Wide outputs need not be logits, so the divergence only counts if the noise is this high too.
_NOISY_DB = 20
_LEAST_PROBABILITY = 2.0**-24
_MAX_BLAMED, _BLAMED_WITHIN_DB = 3, 10
# Evenly spaced rows of each batch's outputs are compared, until they hold about this many values.
_MAX_VALUES = 2**23


@np.errstate(all="ignore")
def _judge(
    reference: Sequence[Floats], outputs: Sequence[Floats], ruined_kl: float
) -> tuple[float, str]:
    """How far the outputs are from the float model's: a number that is over 1 for ruin, and words.

    Both hold a matrix for each batch. Entries that are not finite in float don't count.
    """
    known = np.concatenate([each[np.isfinite(each)] for each in reference])
    # A detector may find another number of boxes.
    if not known.size or [it.shape for it in outputs] != [it.shape for it in reference]:
        return 0, "nan dB"
    errors = [(b - a)[np.isfinite(a)] for a, b in zip(reference, outputs, strict=True)]
    # An offset that all the outputs share would hide the noise, so little of it is signal.
    signal = max(known.var(), np.mean(known**2) / 100, math.ulp(0))
    noise = np.nan_to_num(np.mean(np.concatenate(errors) ** 2) / signal, nan=math.inf)
    severity, words = noise * 10 ** (RUINED_DB / 10), f"{-10 * np.log10(noise):.1f} dB"
    if min(each.shape[1] for each in reference) < _VOCABULARY:
        return severity, words
    kind, within_rows, by_row = ScoreKind(), Noise(), []
    for each in reference:
        kind.add(each)
    for a, b in zip(reference, outputs, strict=True):
        if kind.is_distribution:  # A softmax in float16 gives zeros, which are no infinite error.
            a, b = np.log(np.maximum([a, b], _LEAST_PROBABILITY))
        a, b = np.where(np.isfinite(a), [a, b], -math.inf)[:, np.isfinite(a).any(axis=1)]
        within_rows.add(centred(a), centred(b))
        by_row.append(divergences(a, b))
    found = np.concatenate(by_row).mean(), np.power(10, (_NOISY_DB - within_rows.snr_db) / 10)
    divergence, noisiness = np.nan_to_num(found, nan=math.inf)
    words += f" (as logits, their KL divergence is {divergence:.2g})"
    return max(severity, min(divergence / ruined_kl, noisiness)), words


class Finding(NamedTuple):
    """How far a model is from the float one: a number that is over 1 for ruin, and a sentence."""

    severity: float
    summary: str

    @property
    def is_ruin(self) -> bool:
        return self.severity > 1


class Check:
    """Compares models with `source` on `sample`. `examples` says what the sample is."""

    def __init__(self, source: Quantizable, sample: Sequence[Batch], examples: str) -> None:
        self._source, self._sample, self._examples = source, sample, examples
        self._reference, is_by_token = _outputs(source.compiled(), sample)
        self._ruined_kl = _RUINED_KL_BY_TOKEN if is_by_token else _RUINED_KL_BY_EXAMPLE

    def measure(self, quantized: Model) -> Finding:
        if not any(np.isfinite(each).any() for each in self._reference):
            return Finding(0, NOT_CHECKED)
        progress.step(f"checking a quantized copy on {self._examples}")
        outputs, _ = _outputs(quantized, self._sample)
        severity, words = _judge(self._reference, outputs, self._ruined_kl)
        summary = f"On {self._examples}, the outputs' signal-to-noise ratio is {words}."
        return Finding(severity, summary)

    def warn_of_ruin(self, finding: Finding, recipe: Recipe) -> None:
        """If the model is ruined, name the layers with the largest errors of their own."""
        if not finding.is_ruin:
            return
        progress.step("finding the layers that ruin it")
        scheme, batch = recipe.scheme, self._sample[0]
        source = self._source.with_scheme(scheme)
        layers = {it.name: it for it in source.layers(batch.inputs)}
        errors = LocalErrors.on_batch(source, batch)
        snr_db = errors.by_layer([*layers.values()], scheme, recipe.ranges, recipe.smoothing)
        limit = min(snr_db.values(), default=0) + _BLAMED_WITHIN_DB
        blamed = [layers[name] for name in snr_db if snr_db[name] <= limit][:_MAX_BLAMED]
        if not blamed:
            warn(f"quantizing ruins the model. {finding.summary}")
            return
        formats = " and ".join(dict.fromkeys(it.format(scheme).name for it in blamed))
        cause = f"{formats} ruins {listing([it.name for it in blamed])}. {finding.summary} "
        warn(printable(cause) + _remedy(source, scheme.for_layer(blamed[0].name), blamed))


def _remedy(source: Quantizable, scheme: Scheme, blamed: Sequence[Layer]) -> str:
    """The change that is most likely to help, of those that this backend can run."""
    last_resort = "Layers can be kept in float with ignore="
    if scheme.activations and not scheme.dynamic and scheme.smooth is None:
        last_resort += ", and ranges chosen by another method="
    for advice, changed in _changes(scheme, blamed):
        try:
            source.with_scheme(changed)
        except ValueError:
            continue
        return f"The option most likely to help is {advice}. {last_resort}"
    return last_resort


def _changes(scheme: Scheme, blamed: Sequence[Layer]) -> Iterator[tuple[str, Scheme]]:
    """The schemes that may do better, the likeliest first, each with its option."""
    changed = functools.partial(dataclasses.replace, scheme)
    has_fixed_ranges = scheme.activations and not scheme.dynamic
    # Int8 has more significant bits than the 4-bit and float8 formats, so only these are coarse.
    coarse = [it for it in blamed if it.format(scheme).bits < 8 or not it.format(scheme).is_integer]
    narrow = [layer for layer in coarse if layer.format(scheme).bits < 8]
    if any(layer.is_table for layer in coarse):
        yield 'embeddings="int8"', changed(embeddings=INT8)
    if (
        narrow
        and min(scheme.block_size or math.inf, max(it.terms or math.inf for it in narrow)) > 32
    ):
        yield "block_size=32", changed(block_size=32)
    if coarse and scheme.rounding != "gptq":
        yield 'rounding="gptq", with statistics', changed(rounding="gptq")
    if not coarse and scheme.rounding == "nearest" and all(it.kind == "conv" for it in blamed):
        yield 'rounding="bias_corrected", with statistics', changed(rounding="bias_corrected")
    if not coarse and scheme.smooth is None:
        # A fixed range must hold the largest token of all, so more has to move into the weights.
        strength = 0.8 if has_fixed_ranges else 0.5
        yield f"smooth={strength}, with statistics", changed(smooth=strength)
    if scheme.activations:
        in_float = changed(activations=None, symmetric=False, dynamic=False)
        yield "activations=None", in_float
    if coarse:
        yield 'weights="int8"', changed(weights=INT8)


def _outputs(model: Forward, sample: Sequence[Batch]) -> tuple[list[Floats], bool]:
    """Rows of the logits or else of the first float output, and whether each token has a row.

    Under `jit` there are none.
    """
    found, is_by_token = [], False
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
            found.append(rows[::stride].astype(np.float64))
            is_by_token |= output.ndim > 2
    return found, is_by_token
