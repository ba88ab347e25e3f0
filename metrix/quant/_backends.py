"""Chooses the backend that calibrates and quantizes a model."""

from typing import TYPE_CHECKING, cast

from metrix._models import ModelLike, as_model
from metrix._models.function import FunctionModel
from metrix._scoring.layers import Precompiled
from metrix.quant._jax.model import QuantizableFunction
from metrix.quant._quantizable import TORCH_ADVICE, Quantizable

if TYPE_CHECKING:
    from metrix._models.onnx.model import OnnxModel


def as_quantizable(given: ModelLike, provider: str | None = None) -> Quantizable:
    """`as_model` for a model that is about to be calibrated or quantized."""
    if isinstance(given, Quantizable) and provider is None:
        return given
    model = as_model(given, provider)
    if isinstance(model, Precompiled):
        raise TypeError("this model is already quantized; start from the float model")
    if isinstance(model, FunctionModel):
        return QuantizableFunction(model)
    if model.provider is None:
        raise TypeError(TORCH_ADVICE)
    from metrix.quant._onnx.model import QuantizableOnnx

    return QuantizableOnnx(cast("OnnxModel", model))
