"""Finds the layers that quantizing harms, for `quantize_model`'s check and for `tune`."""
