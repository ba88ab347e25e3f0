"""Lets labels and predicted classes be given by name."""

import collections
import dataclasses
from collections.abc import Iterable
from numbers import Integral

import numpy as np

from metrix._util.trees import are_batches
from metrix._util.typing import ArrayLike

# No class has this id, so a name that is not known is set aside as a label out of range is.
_UNKNOWN = -(2**31)


def checked_names(class_names: object) -> tuple[str, ...] | None:
    if class_names is None:
        return None
    is_list = isinstance(class_names, Iterable) and not isinstance(class_names, str | set | dict)
    names = list(class_names) if is_list else []  # type: ignore[call-overload]
    if not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"class_names must be a list of strings, in order; got {class_names!r}")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"class_names has {repeated[0]!r} twice; each class needs its own name")
    return tuple(map(str, names))


def class_count(num_classes: int | None, class_names: object) -> int | None:
    """The number of classes, which either argument may give."""
    if (names := checked_names(class_names)) is None:
        return num_classes
    if num_classes not in (None, len(names)):
        raise ValueError(f"num_classes is {num_classes}, but there are {len(names)} class_names")
    return len(names)


@dataclasses.dataclass(frozen=True)
class NameEncoder:
    """Turns strings into class ids, and leaves numbers as they are."""

    names: tuple[str, ...]

    def __call__(self, labels: ArrayLike, preds: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        return self._ids(labels), self._ids(preds)

    def _ids(self, given: ArrayLike) -> ArrayLike:
        if are_batches(given):
            return list(map(self._ids, given))
        given = np.asarray(given) if hasattr(given, "columns") else given
        # NumPy and pandas give a type's kind. Arrays whose types have none hold only numbers.
        kind = getattr(getattr(given, "dtype", None), "kind", None)
        if not (isinstance(given, str | list | tuple) or kind in ("U", "O", "T")):
            return given
        items = np.asarray(given, object)
        if not any(isinstance(item, str) for item in items.flat):
            return given
        ids = {name: number for number, name in enumerate(self.names)}
        found = (x if isinstance(x, Integral) else ids.get(x, _UNKNOWN) for x in items.flat)
        return np.fromiter(found, np.int64, items.size).reshape(items.shape)
