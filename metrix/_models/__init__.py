"""One interface, `Model`, over callables, PyTorch and ONNX files. The runtime is chosen here."""

import os

from metrix._models.base import Handle, Input, Mask, Model, ModelInputs, ModelLike, Outputs
from metrix._models.frameworks import wait_for
from metrix._models.function import FunctionModel
from metrix._models.pytorch import TorchModel, is_torch_module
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
    "wait_for",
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


def _opened(given: ModelLike) -> Model:
    if isinstance(given, Model):
        return given
    if isinstance(given, Handle):
        return given._model
    if isinstance(given, str | os.PathLike):
        require("onnx", extra="onnx")
        require("onnxruntime", extra="onnx")
        from metrix._models.onnx.model import OnnxModel

        return OnnxModel(given)
    if not callable(given):
        raise TypeError(
            "a model is a callable from one batch of inputs to outputs, or the path of an ONNX "
            f"file; got {type(given).__name__}"
        )
    return TorchModel(given) if is_torch_module(given) else FunctionModel(given)
