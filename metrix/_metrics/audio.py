"""How close each waveform is to its original, in decibels, as a mean over the waveforms."""

import dataclasses

import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import limbs, wide
from metrix._metrics.mean_of import MeanOf
from metrix._util.arrays import xp
from metrix.inputs._base import TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Layout
from metrix.inputs._numbers import PairRows, Pairs, any_in_row

# Noise with less than this share of the signal's power is what rounding leaves of none.
_ROUNDING = 1e-24


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waveforms(Pairs):
    """Signals along an axis. No ratio to a silent original means anything."""

    def rows(self, batch: TracedBatch, layout: Layout) -> PairRows:
        return _WaveformRows(batch, layout, self)

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL:
            return super().explain(cause)
        return "an original that is all zeros, and so has no signal; leave it out with a mask"


class _WaveformRows(PairRows):
    def faults(self) -> dict[Cause, Array]:
        return {Cause.BAD_LABEL: ~any_in_row(self.labels != 0)} | super().faults()


@built_in()
@declared(without=["ignore_label"])
class SNR(MeanOf):
    """The signal-to-noise ratio, `10 log10(sum(label²) / sum((prediction - label)²))`.

    Each waveform is a row. One without any error makes the mean infinite. Padding changes nothing
    if it is zero in both.

    >>> metric = SNR()
    >>> metric.update([[6, 8]], [[6, 9]])
    >>> metric.get()
    ('snr', 20.0)

    Args:
        axis: the axis of time.
    """

    inputs = Waveforms(axis=-1)
    higher_is_better = True
    axis: int = setting(default=-1)

    def _target(self, labels: Array, preds: Array) -> Array:
        """What counts as signal in the predictions."""
        return labels

    @limbs.in_float64
    def _per_row(self, rows: PairRows) -> Array:
        labels, preds = (wide.float64(x)[0] for x in (rows.exact_labels, rows.exact_preds))
        target = self._target(labels, preds)
        signal, noise = (xp.sum(x * x, axis=1) for x in (target, preds - target))
        ratio = xp.where(noise < _ROUNDING * signal, np.inf, signal / noise)
        # A silent or an infinite prediction has no ratio, and is as bad as can be.
        return (10 * xp.log10(xp.where(xp.isnan(ratio), 0, ratio))).astype(np.float32)


@built_in()
class SISDR(SNR):
    """The scale-invariant signal-to-distortion ratio (Le Roux et al., 2019).

    It is `SNR` against the multiple of the label that lies closest to the prediction, so loudness
    doesn't matter. Means are not taken off first. A silent prediction reads minus infinity.

    >>> metric = SISDR()
    >>> metric.update([[1, 0]], [[10, 1]])
    >>> metric.get()
    ('si_sdr', 20.0)

    Args:
        axis: the axis of time.
    """

    default_name = "si_sdr"

    def _target(self, labels: Array, preds: Array) -> Array:
        return labels * (xp.sum(labels * preds, axis=1) / xp.sum(labels * labels, axis=1))[:, None]
