"""One interface over JAX callables and ONNX files."""

import os
from typing import Any

from metrix._models.activations import Activations
from metrix._models.base import Handle, InputsNeededError, Layer, Model, Range, Ranges
from metrix._models.function import FunctionModel

__all__ = ["Activations", "InputsNeededError", "Layer", "Model", "Range", "Ranges", "as_model"]


def as_model(model: Any) -> Model:
    """Wrap a callable, or open the path of an ONNX file. A `Model` is returned as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, Handle):
        return model._model
    if isinstance(model, str | os.PathLike):
        from metrix._models.onnx_file import OnnxModel

        return OnnxModel(model)
    if not callable(model):
        raise TypeError(
            "a model is a callable from one batch of inputs to outputs, or the path of an ONNX "
            f"file; got {type(model).__name__}"
        )
    return FunctionModel(model)
