"""Quantizes Python callables, whose layers are found in JAX's trace of them."""
