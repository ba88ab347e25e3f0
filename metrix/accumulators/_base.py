"""What all accumulators share."""

import abc
import dataclasses
import operator
from collections.abc import Callable
from typing import ClassVar, Self, TypeGuard, TypeVar, dataclass_transform

import jax
import numpy as np

Tree = TypeVar("Tree")


@dataclass_transform(frozen_default=True, eq_default=False)
class Accumulator(abc.ABC):
    """A summary of rows that can be merged. Each subclass is a frozen dataclass and a pytree.

    Subclass it for a new way of merging. Its annotated fields are arrays of a fixed shape.

    >>> import numpy as np
    >>> class Product(Accumulator):
    ...     value: np.ndarray
    ...     def merge(self, other):
    ...         return Product(self.value * other.value)
    >>> float(Product(np.float32(2)).merge(Product(np.float32(3))).value)
    6.0
    """

    # A subclass may override `of` or `merge`, so it inherits neither of these two promises.
    # Whether `of` gives a summary for each group, when the weights have groups.
    _knows_groups: ClassVar[bool]
    # Whether all its arrays are limbs, and merging adds them.
    _merges_by_addition: ClassVar[bool]

    def __init_subclass__(cls, *, _knows_groups: bool = False, _adds: bool = False) -> None:
        cls._knows_groups, cls._merges_by_addition = _knows_groups, _adds
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    @abc.abstractmethod
    def merge(self, other: Self) -> Self:
        """The summary of both sets of rows. It must be associative and commutative."""

    def _as_table(self) -> "Accumulator":
        """The same summary in the form that `empty` gives, if it is held in a shorter one."""
        return self

    def _stacked(self, count: int) -> Self:
        """This many of it along a new first axis, as for groups."""
        stacked: Self = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), self)
        return stacked

    def _unstacked(self, count: int) -> list[Self]:
        """Each of those."""
        return [jax.tree.map(operator.itemgetter((index, ...)), self) for index in range(count)]


def map_parts(change: Callable[[Accumulator], Accumulator], state: Tree) -> Tree:
    """A pytree of accumulators, with each one changed."""
    changed: Tree = jax.tree.map(change, state, is_leaf=is_accumulator)
    return changed


def merge(a: Tree, b: Tree) -> Tree:
    """Merge two pytrees of accumulators, each with its counterpart.

    >>> from metrix.accumulators import Count
    >>> int(merge({"rows": Count.empty()}, {"rows": Count.empty()})["rows"].value)
    0

    Args:
        a: an accumulator, or tuples, lists and dicts of them.
        b: one of the same structure.

    Returns:
        The summary of the rows of both, in that structure.

    Raises:
        TypeError: if a leaf is a bare array, which has no way to merge.
    """
    # Host arrays are merged by NumPy, which would warn about infinities.
    with np.errstate(all="ignore"):
        merged: Tree = jax.tree.map(_merge_pair, a, b, is_leaf=is_accumulator)
    return merged


def is_accumulator(node: object) -> TypeGuard[Accumulator]:
    return isinstance(node, Accumulator)


def _merge_pair(a: object, b: Accumulator) -> Accumulator:
    if not is_accumulator(a):
        raise TypeError(
            f"a state holds a bare {type(a).__name__}, which cannot be merged; "
            "build it from metrix.accumulators, such as Sum or Average"
        )
    return a.merge(b)
