"""Turns a picture file into a model's input."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metrix._cli.messages import InputError
from metrix._util.extras import require

MAX_PIXELS = 80_000_000
MAX_SIDE = 8192  # Of what a picture is scaled to.

# Pillow goes by content, and would hand PostScript named x.jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# The last line can't be decoded. Those count as pictures so that they are refused, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".pbm", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2"),
)


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """Turns upright, scales, crops the centre, and gives `(pixel / 255 - mean) / std`.

    Without a mean and deviation, it gives the pixels' bytes.
    """

    size: tuple[int, int]
    resize: int | None = None
    channels: int = 3
    layout: str = "nchw"
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def __str__(self) -> str:
        text = f"{self.size[0]}x{self.size[1]} {'RGB' if self.channels == 3 else 'grey'}"
        if self.mean_and_std is None:
            return f"{text} bytes, {self.layout}"
        mean, std = (",".join(f"{value:g}" for value in each) for each in self.mean_and_std)
        return f"{text}, {self.layout}, mean {mean}, std {std}"

    def __call__(self, path: Path) -> NDArray[Any]:
        pil = require("PIL.Image", extra="images")
        height, width = self.size
        picture = _open(path, "RGB" if self.channels == 3 else "L")
        picture = picture.resize((width, height), pil.Resampling.BILINEAR, self._box(*picture.size))
        planes = np.atleast_3d(picture).transpose(2, 0, 1)
        if self.mean_and_std is not None:
            mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in self.mean_and_std)
            planes = (planes.astype(np.float32, order="C") / np.float32(255) - mean) / std
        return planes if self.layout == "nchw" else planes.transpose(1, 2, 0)

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of the picture that is kept. Cropping first bounds the work for any shape."""
        if self.resize is None:
            zoom = max(self.size[0] / height, self.size[1] / width)
        else:
            zoom = self.resize / min(width, height)
        left = max(0, (width - self.size[1] / zoom) / 2)
        top = max(0, (height - self.size[0] / zoom) / 2)
        return left, top, width - left, height - top


def _open(path: Path, mode: str) -> Any:
    pil = require("PIL.Image", extra="images")
    upright = require("PIL.ImageOps", extra="images").exif_transpose
    too_large = InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; scale it down")
    pil.init()
    try:
        with pil.open(path, formats=[name for name in _FORMATS if name in pil.OPEN]) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            if picture.mode == "F" or (picture.mode == "I" and picture.format != "PPM"):
                raise InputError(f"{path}: 32-bit pixels have no set range; save it with 8 or 16")
            return _flattened(upright(picture), pil).convert(mode)
    except InputError:
        raise
    except (pil.DecompressionBombError, pil.DecompressionBombWarning):
        raise too_large from None
    except pil.UnidentifiedImageError:
        raise InputError(f"{path}: damaged, or not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders have no common error type.
        raise InputError(f"{path}: can't be decoded ({error})") from None


def _flattened(picture: Any, pil: Any) -> Any:
    """Eight bits and no transparency. `convert` alone would clip the one and drop the other."""
    if picture.mode.startswith("I"):
        return pil.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    if picture.has_transparency_data:
        return pil.alpha_composite(pil.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture
