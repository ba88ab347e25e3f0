"""Quantizes arrays and whole models to int8."""

from metrix.quant._affine import dequantize, qparams, quantize

__all__ = ["dequantize", "qparams", "quantize"]
