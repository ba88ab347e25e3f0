"""What all accumulators share."""

import abc
import dataclasses
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Tree = TypeVar("Tree")


@dataclass_transform(frozen_default=True, eq_default=False)
class Accumulator(abc.ABC):
    """A summary of rows that can be merged. Each subclass is a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    @abc.abstractmethod
    def merge(self, other: Self) -> Self:
        """The summary of both sets of rows."""


def merge(a: Tree, b: Tree) -> Tree:
    """Merge two pytrees of accumulators that have the same structure."""
    # Host arrays are merged by NumPy, which would warn about infinities.
    with np.errstate(all="ignore"):
        merged: Tree = jax.tree.map(_merge_pair, a, b, is_leaf=is_accumulator)
    return merged


def is_accumulator(node: object) -> bool:
    return isinstance(node, Accumulator)


def _merge_pair(a: Any, b: Any) -> Any:
    if not is_accumulator(a):
        raise TypeError(
            f"a state holds a bare {type(a).__name__}, which cannot be merged; "
            "build it from metrix.accumulators, such as Sum or Average"
        )
    return a.merge(b)
