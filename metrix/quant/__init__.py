"""Quantizes arrays and whole models to 8 or 4 bits."""

from metrix.quant._affine import dequantize, qparams, quantize
from metrix.quant._calibration.collect import collect_statistics
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._model import QuantizedModel
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.recipe import LayerPlan
from metrix.quant._quantize import load_weights, quantize_model
from metrix.quant._search.tune import BudgetError, tune

__all__ = [
    "BudgetError",
    "LayerPlan",
    "Plan",
    "QuantizedModel",
    "Statistics",
    "collect_statistics",
    "dequantize",
    "load_weights",
    "qparams",
    "quantize",
    "quantize_model",
    "tune",
]
