"""Lets labels and predicted classes be given by name."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np
from jax import Array

from metrix._kernels import wide
from metrix._util.arrays import searchsorted, xp
from metrix._util.trees import are_batches
from metrix._util.typing import ArrayLike
from metrix.inputs._layout import squeezed

# No class has this id, so a name that is not known is set aside as a label out of range is.
_UNKNOWN = -(2**31)


ClassNames: TypeAlias = Sequence[str] | Sequence[int]


def checked_names(class_names: object, option: str = "class_names") -> ClassNames | None:
    if class_names is None:
        return None
    is_list = isinstance(class_names, Iterable) and not isinstance(class_names, str | set | dict)
    given = list(class_names) if is_list else []  # type: ignore[call-overload]
    if given and all(isinstance(name, Integral) and abs(int(name)) < 2**31 - 1 for name in given):
        names: ClassNames = tuple(map(int, given))
    elif given and all(isinstance(name, str) for name in given):
        names = tuple(map(str, given))
    else:
        raise TypeError(
            f"{option} must be a list of strings, or of integers that fit 32 bits, in order; "
            f"got {class_names!r}"
        )
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{option} has {repeated[0]!r} twice; each needs a name of its own")
    return names


def are_numbers(names: ClassNames | None) -> bool:
    return bool(names and isinstance(names[0], int))


def ids_among(names: ClassNames, given: wide.Numbers) -> Array:
    """The place of each number among names that are integers, or -1 if it is none of them."""
    if tuple(names) == tuple(range(len(names))):  # These need no search.
        ids = wide.to_ids(given)
        return xp.where(ids < len(names), ids, -1)
    order = np.argsort(names).astype(np.int32)
    known, whole = np.array(names, np.int32)[order], wide.nearest_int32(given)
    at = xp.minimum(searchsorted(known, whole), len(known) - 1)
    is_known = wide.subtract(given, xp.take(known, at)) == 0
    return xp.where(is_known, xp.take(order, at), -1)


def class_count(num_classes: int | None, class_names: object) -> int | None:
    """The number of classes, which either argument may give."""
    if (names := checked_names(class_names)) is None:
        return num_classes
    if num_classes not in (None, len(names)):
        raise ValueError(f"num_classes is {num_classes}, but there are {len(names)} class_names")
    return len(names)


@dataclasses.dataclass(frozen=True)
class NameEncoder:
    """Turns strings into the numbers that stand for their classes, and leaves numbers as they are.

    Args:
        names: the classes' names.
        reads_ids: whether labels are classes, and not a row over the classes.
        takes_one_score: whether predictions that are shaped like the labels are scores.
        option: the argument that gave the names.
    """

    names: ClassNames
    reads_ids: bool = True
    takes_one_score: bool = False
    option: str = "class_names"

    def __call__(self, labels: ArrayLike, preds: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        ids = self._ids(labels), self._ids(preds)
        if self.reads_ids and (name := self._misleading_name):
            first = [np.shape(x[0] if are_batches(x) else x) for x in ids]
            has_ids = squeezed(first[0]) == squeezed(first[1]) and not self.takes_one_score
            has_ids = has_ids and not holds_strings(preds)
            if math.prod(first[0]) and (has_ids or not holds_strings(labels)):
                raise ValueError(
                    f"{self.option} has the string {name!r}, and numbers were given, so "
                    f"{int(name)} could be that name or an id; if the numbers are the names, pass "
                    f"{self.option} as integers, and if they are ids, pass strings in their place"
                )
        return ids

    @functools.cached_property
    def _misleading_name(self) -> str | None:
        """If all names spell integers, the first that spells another than its class's id."""
        names = [x for x in self.names if isinstance(x, str) and re.fullmatch(r"-?\d+", x)]
        if len(names) < len(self.names):
            return None
        return next((name for at, name in enumerate(names) if int(name) != at), None)

    def _ids(self, given: ArrayLike) -> ArrayLike:
        if are_batches(given):
            return list(map(self._ids, given))
        if not holds_strings(given):
            return given
        items = np.asarray(given, object)
        ids = {
            str(name): name if isinstance(name, int) else at for at, name in enumerate(self.names)
        }
        found = (x if isinstance(x, Integral) else ids.get(x, _UNKNOWN) for x in items.flat)
        return np.fromiter(found, np.int64, items.size).reshape(items.shape)


def holds_strings(given: ArrayLike) -> bool:
    if are_batches(given):
        return all(map(holds_strings, given))
    given = np.asarray(given) if hasattr(given, "columns") else given
    # NumPy and pandas give a type's kind. Arrays whose types have none hold only numbers.
    kind = getattr(getattr(given, "dtype", None), "kind", None)
    may_hold = isinstance(given, str | list | tuple) or kind in ("U", "O", "T")
    return may_hold and any(isinstance(item, str) for item in np.asarray(given, object).flat)
