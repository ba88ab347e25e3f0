"""How close each picture is to its original, as a mean over the pictures."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import ssim, wide
from metrix._metrics.mean_of import MeanOf
from metrix._util import checks
from metrix._util.arrays import xp
from metrix.inputs._pictures import PictureRows, Pictures


@declared(without=["ignore_label"])
class PictureQuality(MeanOf):
    higher_is_better = True
    _min_size = 1
    data_range: float = setting(least=1e-15, most=1e15)
    __channel_axis: int | None = setting(default=-1, alias="channel_axis")

    def _configure(self) -> None:
        self.inputs: Pictures = Pictures(self.__channel_axis, self.data_range, self._min_size)


@built_in()
class PSNR(PictureQuality):
    """The mean over the pictures of `10 log10(data_range² / MSE)`, in decibels.

    A picture without any error makes it infinite.

    Pictures that contradict `data_range` are bad values, here and for `SSIM` and `MSSSIM`:

    - an original whose values spread over more than 1.5 times `data_range`;
    - a prediction that spreads that wide together with its original, or 32 times if it holds
      floats;
    - with a `data_range` of 100 or more, originals that are all floats within ±1.5. One brighter
      picture clears the rest, and `on_invalid="skip"` reads the value of them all.

    >>> import numpy as np
    >>> metric = PSNR(data_range=255)
    >>> metric.update(np.zeros((2, 8, 8, 3)), np.full((2, 8, 8, 3), 25.5))
    >>> round(metric.get()[1], 4)
    20.0
    """

    def _per_row(self, rows: PictureRows) -> Array:
        return -10 * xp.log10(rows.mean((rows.errors / self.data_range) ** 2))


@built_in()
class SSIM(PictureQuality):
    """The structural similarity, as a mean over the pictures, their channels and their windows.

    As in the original paper, windows are Gaussian with a sigma of 1.5 and 11 pixels across, and lie
    wholly inside the picture. That is scikit-image's value with `gaussian_weights=True` and
    `use_sample_covariance=False`.

    >>> import numpy as np
    >>> pictures = np.random.default_rng(0).random((2, 16, 16, 3))
    >>> metric = SSIM(data_range=1)
    >>> metric.update(pictures, pictures / 2)
    >>> round(metric.get()[1], 2)
    0.64
    """

    _min_size = ssim.WINDOW
    value_range = (-1, 1)
    _broken_value = 0

    def _per_row(self, rows: PictureRows) -> Array:
        return next(self._similarities(rows, 1))

    def _similarities(self, rows: PictureRows, scales: int) -> Iterator[Array]:
        """Each picture's value at full size, half size and so on. Only the last has brightness."""
        size = rows.labels.shape

        def as_planes(x: Array) -> Array:
            """Channels that come first count as pictures of their own, which moves no data."""
            is_last = self.inputs.channel_axis in (-1, 3)
            return x if is_last else x.reshape(-1, *size[-2:], 1, *x.shape[len(size) :])

        both = [jax.tree.map(as_planes, x) for x in (rows.exact_labels, rows.exact_preds)]
        corners = jax.tree.map(lambda x: x[:, :1, :1], both)
        total = xp.add(*map(wide.subtract, both, corners))
        offset = xp.add(*map(wide.float32, corners))
        gap, margin, shape = as_planes(rows.errors), ssim.WINDOW - 1, list(size)
        for scale in range(scales):
            is_last = scale == scales - 1
            lost = ssim.dissimilarity(total, offset, gap, self.data_range, with_brightness=is_last)
            for axis in self.inputs.pixel_axes:
                shape[axis] = (size[axis] >> scale) - margin
            yield 1 - rows.mean(lost.reshape(shape), margin, scale)
            total, gap = _halved(total), _halved(gap)


def _halved(planes: Array) -> Array:
    """The mean of each 2 x 2 pixels. An odd last line or column is dropped."""
    lines = planes[:, :-1:2] + planes[:, 1::2]
    return (lines[:, :, :-1:2] + lines[:, :, 1::2]) / 4


def _checked_exponents(given: Sequence[float]) -> tuple[float, ...]:
    if not np.iterable(given) or not 1 <= len(given) <= 10:
        raise ValueError(
            f"scale_weights must list a number for each of 1 to 10 scales; got {given}"
        )
    return tuple(checks.number("each of scale_weights", each, least=0) for each in given)


@built_in()
@declared()
class MSSSIM(SSIM):
    """The multi-scale structural similarity (Wang et al., 2003), as a mean over the pictures.

    It multiplies the contrast and structure of `SSIM` at each scale, and its brightness at the
    coarsest, each to a power. A negative factor counts as 0. With the paper's five scales, pictures
    must be at least 176 pixels across.

    >>> pictures = np.random.default_rng(0).random((1, 176, 176, 1))
    >>> metric = MSSSIM(data_range=1)
    >>> metric.update(pictures, pictures / 2)
    >>> round(metric.get()[1], 1)
    0.8

    Args:
        scale_weights: the power for each scale, finest first. Fewer suit smaller pictures.
    """

    default_name = "ms_ssim"
    value_range = (0, 1)
    scale_weights: Sequence[float] = setting(
        default=(0.0448, 0.2856, 0.3001, 0.2363, 0.1333), convert=_checked_exponents
    )

    def _configure(self) -> None:
        self._min_size = ssim.WINDOW << (len(self.scale_weights) - 1)
        self._arguments["scale_weights"] = list(self.scale_weights)
        super()._configure()

    def _per_row(self, rows: PictureRows) -> Array:
        pairs = zip(
            self._similarities(rows, len(self.scale_weights)), self.scale_weights, strict=True
        )
        return xp.stack([xp.maximum(each, 0) ** power for each, power in pairs]).prod(axis=0)
