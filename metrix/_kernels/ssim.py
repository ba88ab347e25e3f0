"""The structural similarity of each Gaussian window of two pictures (Wang et al., 2004)."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax import Array, lax

from metrix._util.arrays import is_on_host, xp

WINDOW = 11
_SIGMA, _K1, _K2 = 1.5, 0.01, 0.03
_BELL = np.exp(-0.5 * ((np.arange(WINDOW) - WINDOW // 2) / _SIGMA) ** 2)
_TAPS: list[float] = (_BELL / _BELL.sum()).tolist()

# The mean and the variance of the pictures' sum, and those of their difference.
Moments: TypeAlias = tuple[tuple[Array, Array], tuple[Array, Array]]


def dissimilarity(
    total: Array, offset: Array, gap: Array, data_range: float, *, with_brightness: bool
) -> Array:
    """One less the SSIM of each window that lies wholly inside the pictures.

    Written in the pictures' sum and difference, SSIM needs four moments where the usual form needs
    five, and nothing cancels when the pictures are alike.

    Args:
        total: the sum of the two, less `offset`, shaped (pictures, height, width, channels).
        offset: a typical value of that sum, which keeps the rest small, for each channel.
        gap: their difference.
        data_range: the greatest possible pixel value less the least.
        with_brightness: whether the windows' means count, or only their contrast and structure.

    Returns:
        An array shaped (pictures, lines of windows, windows of all channels in a line).
    """
    count, height, width, channels = total.shape
    offset = xp.tile(offset, (1, 1, width - WINDOW + 1, 1)).reshape(count, 1, -1)
    pictures = total.reshape(count, height, -1), gap.reshape(count, height, -1), offset

    def one(columns: Callable[[Array, Array], Moments], picture: tuple[Array, ...]) -> Array:
        along_lines = (_pooled_across(*each, channels) for each in columns(*picture[:2]))
        (total_mean, total_variance), (gap_mean, gap_variance) = along_lines
        brightness = ((total_mean + picture[2]) ** 2 + gap_mean**2) / 2 + (_K1 * data_range) ** 2
        contrast = (total_variance + gap_variance) / 2 + (_K2 * data_range) ** 2
        in_brightness, in_structure = gap_mean**2 / brightness, gap_variance / contrast
        if not with_brightness:
            return in_structure
        return in_brightness + in_structure - in_brightness * in_structure

    # A CPU takes one picture at a time, which fits its cache.
    if is_on_host(pictures):
        return xp.stack([one(_down_columns, each) for each in zip(*pictures, strict=True)])
    on_cpu = functools.partial(lax.map, functools.partial(one, _columns_on_cpu))
    elsewhere = jax.vmap(functools.partial(one, _columns))
    lost: Array = lax.platform_dependent(pictures, cpu=on_cpu, default=elsewhere)
    return lost


def _down_columns(total: Array, gap: Array) -> Moments:
    return _moments(_shifts(total, 0)), _moments(_shifts(gap, 0))


def _columns(total: Array, gap: Array) -> Moments:
    """The moments down each window's columns. The barrier keeps them from being found 11 times."""
    moments: Moments = lax.optimization_barrier(_down_columns(total, gap))
    return moments


def _columns_on_cpu(total: Array, gap: Array) -> Moments:
    """XLA's CPU backend fuses through a barrier, but not through a branch."""

    def unread(total: Array, gap: Array) -> Moments:
        return ((_shifts(total, 0)[0],) * 2,) * 2

    moments: Moments = lax.cond(xp.isnan(gap[0, 0]), unread, _columns, total, gap)
    return moments


def _pooled_across(means: Array, variances: Array, channels: int) -> tuple[Array, Array]:
    """Each window's mean and variance: that within its columns, plus that between them."""
    mean, between = _moments(_shifts(means, 1, channels))
    return mean, _weighted(_shifts(variances, 1, channels)) + between


def _moments(shifts: list[Array]) -> tuple[Array, Array]:
    # Measured from the middle pixel, the squares stay as small as the variance that they give.
    middle = shifts[WINDOW // 2]
    gaps = [each - middle for each in shifts]
    mean = _weighted(gaps)
    return middle + mean, _weighted([gap * gap for gap in gaps]) - mean * mean


def _shifts(x: Array, axis: int, step: int = 1) -> list[Array]:
    size = x.shape[axis] - (WINDOW - 1) * step
    cuts = (slice(tap * step, tap * step + size) for tap in range(WINDOW))
    return [x[:, cut] if axis else x[cut] for cut in cuts]


def _weighted(shifts: list[Array]) -> Array:
    terms = [tap * each for tap, each in zip(_TAPS, shifts, strict=True)]
    return sum(terms[1:], terms[0])
