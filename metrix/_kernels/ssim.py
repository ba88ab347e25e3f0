"""The structural similarity of each Gaussian window of two pictures (Wang et al., 2004)."""

import numpy as np
from jax import Array, lax

WINDOW = 11
_SIGMA, _K1, _K2 = 1.5, 0.01, 0.03
_BELL = np.exp(-0.5 * ((np.arange(WINDOW) - WINDOW // 2) / _SIGMA) ** 2)
_TAPS: list[float] = (_BELL / _BELL.sum()).tolist()


def dissimilarity(
    total: Array, offset: Array, gap: Array, axes: tuple[int, int], data_range: float
) -> Array:
    """One less the SSIM of each window that lies wholly inside the pictures.

    Written in the pictures' sum and difference, SSIM needs four moments where the usual form needs
    five, and nothing cancels when the pictures are alike.

    Args:
        total: the sum of the two pictures, less `offset`.
        offset: a typical value of that sum, which keeps the rest small.
        gap: their difference.
        axes: those of the height and the width.
        data_range: the greatest possible pixel value less the least.
    """
    (total_mean, total_variance), (gap_mean, gap_variance) = (
        _moments(x, axes) for x in (total, gap)
    )
    brightness = ((total_mean + offset) ** 2 + gap_mean**2) / 2 + (_K1 * data_range) ** 2
    contrast = (total_variance + gap_variance) / 2 + (_K2 * data_range) ** 2
    in_brightness, in_structure = gap_mean**2 / brightness, gap_variance / contrast
    return in_brightness + in_structure - in_brightness * in_structure


def _moments(x: Array, axes: tuple[int, int]) -> tuple[Array, Array]:
    """Each window's mean and variance: that within its columns, plus that between them."""
    column_mean, within = lax.optimization_barrier(_moments_along(x, axes[0]))
    mean, between = _moments_along(column_mean, axes[1])
    return mean, _weighted(_shifts(within, axes[1])) + between


def _moments_along(x: Array, axis: int) -> tuple[Array, Array]:
    # Measured from the middle pixel, the squares stay as small as the variance that they give.
    shifts = _shifts(x, axis)
    middle = shifts[WINDOW // 2]
    gaps = [each - middle for each in shifts]
    mean = _weighted(gaps)
    return middle + mean, _weighted([gap * gap for gap in gaps]) - mean * mean


def _shifts(x: Array, axis: int) -> list[Array]:
    size = x.shape[axis] - WINDOW + 1
    return [lax.slice_in_dim(x, start, start + size, axis=axis) for start in range(WINDOW)]


def _weighted(shifts: list[Array]) -> Array:
    terms = [tap * each for tap, each in zip(_TAPS, shifts, strict=True)]
    return sum(terms[1:], terms[0])
