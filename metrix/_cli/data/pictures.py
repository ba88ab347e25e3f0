"""Turns a picture file into a model's input."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from metrix._cli.output import InputError, note
from metrix._util.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 8192  # The longest side that a picture may be scaled to.

# Pillow picks a decoder by content, and would hand PostScript named x.jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# Those on the last line can't be decoded. They are listed so that they are refused, not skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".pbm", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2"),
)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags.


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

    def __call__(self, path: Path) -> NDArray[np.generic]:
        pil = require("PIL.Image", extra="images")
        height, width = self.size
        picture = open_picture(path, "RGB" if self.channels == 3 else "L")
        picture = picture.resize((width, height), pil.Resampling.BILINEAR, self._box(*picture.size))
        planes: NDArray[np.uint8 | np.floating] = np.atleast_3d(np.asarray(picture)).transpose(
            2, 0, 1
        )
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


def open_picture(path: Path, mode: str) -> "Image":
    pil = require("PIL.Image", extra="images")
    # Pillow's own TIFF reader garbles 16-bit pictures that store one colour after another.
    require("PIL.TiffImagePlugin", extra="images").READ_LIBTIFF = True
    too_large = InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; scale it down")
    pil.init()
    try:
        with pil.open(path, formats=[name for name in _FORMATS if name in pil.OPEN]) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            picture.load()
            # Broken EXIF data raises errors of many types, and leaves the pixels as they are.
            with contextlib.suppress(Exception):
                require("PIL.ImageOps", extra="images").exif_transpose(picture, in_place=True)
            return _opaque_bytes(picture, path).convert(mode)
    except InputError:
        raise
    except (pil.DecompressionBombError, pil.DecompressionBombWarning):
        raise too_large from None
    except pil.UnidentifiedImageError:
        raise InputError(
            f"{path}: damaged, or not one of {', '.join(_FORMATS)} in a bit depth that Pillow "
            "reads; save it as an 8-bit or 16-bit PNG"
        ) from None
    except Exception as error:  # Pillow's decoders have no common error type.
        raise InputError(f"{path}: can't be decoded ({error})") from None


def _opaque_bytes(picture: "Image", path: Path) -> "Image":
    """The picture in 8 bits, over white. `convert` would clip deep pixels and drop transparency."""
    from PIL import Image

    tags = getattr(picture, "tag_v2", {})
    is_unsigned = tags.get(_SAMPLE_FORMAT, (1,))[0] == 1
    if picture.mode == "F" or (picture.mode == "I" and picture.format != "PPM") or not is_unsigned:
        raise InputError(
            f"{path}: signed, floating-point and 32-bit pixels have no set range; save it with 8 "
            "or 16 unsigned bits"
        )
    if picture.mode.startswith("I"):
        white, pixels = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1, np.asarray(picture)
        if 0 < pixels.max() <= white // 16:
            _mention_dark_pictures()
        grey = np.rint(pixels * (255 / white)).astype(np.uint8)
        # A TIFF may count from white, which Pillow allows for only up to 8 bits.
        return Image.fromarray(255 - grey if tags.get(_PHOTOMETRIC) == 0 else grey)
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(background, picture.convert("RGBA"))
    return picture


@functools.cache
def _mention_dark_pictures() -> None:
    note(
        "some pictures use under a sixteenth of their bit depth's range, and so are nearly black; "
        "if they hold 12-bit values in 16 bits, scale them up first"
    )
