"""Quantizes arrays and whole models to int8."""

from metrix.quant._affine import dequantize, qparams, quantize
from metrix.quant._collect import collect_statistics
from metrix.quant._plan import LayerPlan, Plan
from metrix.quant._quantize import QuantizedModel, quantize_model
from metrix.quant._statistics import Statistics
from metrix.quant._tune import tune

__all__ = [
    "LayerPlan",
    "Plan",
    "QuantizedModel",
    "Statistics",
    "collect_statistics",
    "dequantize",
    "qparams",
    "quantize",
    "quantize_model",
    "tune",
]
