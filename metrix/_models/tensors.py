"""Lets PyTorch's tensors stand among a model's inputs and outputs."""

from typing import Any

from metrix._core.convert import as_array


def from_torch(leaf: Any, name: str = "a model's input") -> Any:
    """A PyTorch tensor as a NumPy array, and anything else as it is."""
    return as_array(leaf, name) if hasattr(leaf, "detach") else leaf
