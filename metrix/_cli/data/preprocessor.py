"""Prepares pictures as a Hugging Face model's own `preprocessor_config.json` says."""

from pathlib import Path

import numpy as np

from metrix._cli.data.pictures import open_picture
from metrix._cli.output import InputError
from metrix._models.hugging_face import folders_of
from metrix._util.extras import MissingExtraError, require
from metrix._util.typing import HostArray

CONFIG = "preprocessor_config.json"
_BY_FLAGS = "give --mean and --std, and if the model needs them, --resize and --image-size"


def config_beside(model: Path) -> Path | None:
    return next((x / CONFIG for x in folders_of(model) if (x / CONFIG).is_file()), None)


class Preprocessor:
    """Has transformers do the work, since a file's keys mean what its processor's class says."""

    def __init__(self, config: Path, layout: str) -> None:
        self._config, self._axes = config, (0, 1, 2) if layout == "nchw" else (1, 2, 0)
        try:
            self._process = require(
                "transformers", extra="transformers"
            ).AutoImageProcessor.from_pretrained(
                config.parent, local_files_only=True, trust_remote_code=False, backend="pil"
            )
        except MissingExtraError as error:
            raise InputError(f"{config} can't be read: {error}. Or {_BY_FLAGS}") from None
        except Exception as error:
            cause = str(error).partition(". ")[0]
            raise InputError(
                f"{config} can't be used ({cause}); put the model's config.json beside it, or "
                f"{_BY_FLAGS}"
            ) from None
        blanks = (require("PIL.Image", extra="images").new("RGB", x) for x in [(8, 9), (9, 8)])
        if len({self._prepared(blank).shape for blank in blanks}) > 1:
            raise InputError(f"{config} leaves pictures in different shapes; {_BY_FLAGS}")

    def __str__(self) -> str:
        return f"{self._config} says"

    def __call__(self, path: Path) -> HostArray:
        return self._prepared(open_picture(path, "RGB"))

    def _prepared(self, picture: object) -> HostArray:
        (pixels,) = self._process(picture, return_tensors="np")["pixel_values"]
        return np.asarray(pixels, np.float32).transpose(self._axes)
