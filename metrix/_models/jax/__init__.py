"""Python callables as models. JAX traces them to find their layers and to quantize those."""
