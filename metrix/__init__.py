"""Streaming evaluation metrics on JAX."""
