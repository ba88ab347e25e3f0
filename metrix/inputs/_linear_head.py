"""Logits that are given by their last linear layer, so that they need never exist whole."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._util import checks
from metrix._util.typing import AnyArray, ArrayLike, DType, Shape


class LinearHead:
    """Stands for the logits `hidden @ kernel + bias`, as the `preds` of any metric of classes.

    Only a block of rows' logits exists at a time, which saves most of the memory that a large
    vocabulary takes. They are computed in the type that JAX gives `hidden @ kernel`.

    >>> import metrix
    >>> metric = metrix.TopKAccuracy(1)
    >>> metric.update([0, 2], LinearHead(np.eye(2), np.array([[3.0, 1, 0], [0, 2, 1]])))
    >>> metric.get()
    ('top_k_accuracy_1', 0.5)

    Args:
        hidden: the hidden states, shaped `(..., features)`, with the labels' shape in front.
        kernel: the weights, shaped `(features, classes)`. PyTorch's `Linear.weight` and a tied
            embedding table are the other way round, so pass their `.T`.
        bias: one number for each class, or None.
        soft_cap: if given, the logits are `soft_cap * tanh(logits / soft_cap)`, as in Gemma 2.

    Raises:
        ValueError: if the shapes don't fit each other.
    """

    def __init__(
        self,
        hidden: ArrayLike,
        kernel: ArrayLike,
        bias: ArrayLike = None,
        *,
        soft_cap: float | None = None,
    ) -> None:
        hidden, kernel, bias = (
            x if x is None or hasattr(x, "dtype") else np.array(x) for x in (hidden, kernel, bias)
        )
        rows, table = tuple(np.shape(hidden)), tuple(np.shape(kernel))
        if len(table) != 2 or rows[-1:] != table[:1]:
            remedy = "pass kernel.T" if rows[-1:] == table[1:] else "kernel is (features, classes)"
            raise ValueError(f"hidden states {rows} don't fit a kernel of shape {table}; {remedy}")
        if bias is not None and tuple(np.shape(bias)) != table[1:]:
            raise ValueError(f"bias has shape {np.shape(bias)}, but there are {table[1]} classes")
        if soft_cap is not None and checks.number("soft_cap", soft_cap, least=0) == 0:
            raise ValueError("soft_cap must be above 0; pass None for no cap")
        self._arrays, self._soft_cap = (hidden, kernel, bias), soft_cap and float(soft_cap)

    @property
    def shape(self) -> Shape:
        """The shape of the logits."""
        return *self._arrays[0].shape[:-1], self._arrays[1].shape[1]

    @property
    def dtype(self) -> DType:
        """The type of the logits."""
        return jnp.result_type(*(x.dtype for x in self._arrays if x is not None))

    def _flat(self) -> tuple[Array, int]:
        """The hidden states with one axis of rows, and the class count."""
        return self._arrays[0].reshape(math.prod(self.shape[:-1]), -1), self.shape[-1]

    def _logits(self, hidden: Array) -> Array:
        _, kernel, bias = self._arrays
        logits: Array = hidden @ kernel if bias is None else hidden @ kernel + bias[None]
        return (
            logits if self._soft_cap is None else self._soft_cap * jnp.tanh(logits / self._soft_cap)
        )


def _unflatten(soft_cap: float | None, arrays: tuple[AnyArray, ...]) -> LinearHead:
    """JAX may put anything in place of the arrays, so this skips the constructor's checks."""
    head = LinearHead.__new__(LinearHead)
    head._arrays, head._soft_cap = tuple(arrays), soft_cap
    return head


jax.tree_util.register_pytree_node(LinearHead, lambda x: (x._arrays, x._soft_cap), _unflatten)


def is_head(value: object) -> bool:
    return isinstance(value, LinearHead)
