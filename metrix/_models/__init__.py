"""One interface, `Model`, over callables, modules and files. The runtime is chosen here."""

import copy
import os
from pathlib import Path
from typing import Any

from metrix._data.source import Tokenizer
from metrix._models import hugging_face, tokenizers
from metrix._models.base import Handle, Input, Mask, Model, ModelInputs, ModelLike, Outputs
from metrix._models.frameworks import wait_for
from metrix._models.function import FunctionModel
from metrix._models.gguf import GgufModel
from metrix._models.hugging_face import HUB
from metrix._models.pytorch import TorchModel, is_torch_module
from metrix._models.recorded.model import SUFFIX, Recorded
from metrix._util import checks
from metrix._util.extras import require

__all__ = [
    "Handle",
    "Input",
    "Mask",
    "Model",
    "ModelInputs",
    "ModelLike",
    "Outputs",
    "as_model",
    "as_models",
    "as_tokenizer",
    "wait_for",
    "with_size",
]


def as_models(*given: ModelLike, provider: str | None = None) -> list[Model]:
    """Wrap callables and open ONNX files, which then run on the execution provider `provider`."""
    models = [_opened(each) for each in given]
    if provider is None:
        return models
    if not any(model.provider for model in models):
        raise ValueError(
            f'provider="{provider}" is for ONNX files, and a callable runs where its own library '
            "puts it; drop it"
        )
    return [model.on(provider) for model in models]


def as_model(given: ModelLike, provider: str | None = None) -> Model:
    """`as_models` for one model."""
    return as_models(given, provider=provider)[0]


def with_size(model: ModelLike, weight_bytes: int) -> ModelLike:
    """State a model's size, where metrix cannot find it or would find another.

    Args:
        model: as for `score`. It is not changed.
        weight_bytes: the size that reports give, and that `best` ranks it by.

    Returns:
        The model, to pass to `compare` or `record`.

    >>> import numpy as np
    >>> import metrix
    >>> metrix.compare(np.abs, with_size(np.abs, 1000), [np.eye(2)]).weight_bytes.candidate
    1000
    """
    sized = copy.copy(as_model(model))
    sized.stated_bytes = checks.whole("weight_bytes", weight_bytes, least=1)
    return sized


def as_tokenizer(given: Any) -> Tokenizer:
    """A library's tokenizer, a function, or that of a model's files."""
    if isinstance(given, Tokenizer):
        return given
    if not isinstance(given, str | os.PathLike):
        return tokenizers.of_library(given)
    name = os.fspath(given)
    path = hugging_face.downloaded(name, weights=False) if name.startswith(HUB) else Path(name)
    if not path.exists():
        raise FileNotFoundError(f"there is no {name}; a model on the hub is named {HUB}owner/model")
    found = tokenizers.in_folder(path, name) if path.is_dir() else as_model(path).tokenizer
    if found is None:
        raise ValueError(f"{name} has no tokenizer; name a GGUF file, or a folder with one's files")
    return found


def _from_files(name: str) -> Model:
    path = hugging_face.downloaded(name) if name.startswith(HUB) else Path(name)
    if path.is_dir():
        return hugging_face.HuggingFaceModel(path, name)
    if path.suffix.lower() == ".gguf":
        return GgufModel(path, name)
    if path.suffix.lower() == SUFFIX:
        return Recorded(path, name)
    require("onnx", extra="onnx")
    require("onnxruntime", extra="onnx")
    from metrix._models.onnx.model import OnnxModel

    return OnnxModel(path if name.startswith(HUB) else name)


def _opened(given: ModelLike) -> Model:
    if isinstance(given, Model):
        return given
    if isinstance(given, Handle):
        return given._model
    if isinstance(given, str | os.PathLike):
        return _from_files(os.fspath(given))
    if not callable(given):
        raise TypeError(
            "a model is a callable from one batch of inputs to outputs, or the path of its files; "
            f"got {type(given).__name__}"
        )
    return TorchModel(given) if is_torch_module(given) else FunctionModel(given)
