"""Checks of constructor arguments. Each returns the value as a plain Python one."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def whole(name: str, value: Any, *, least: int | None = None, most: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most}; got {value}")
    return int(value)


def number(name: str, value: Any, *, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name} must be finite and in [{least:g}, {most:g}]; got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def choice(name: str, value: T, choices: Collection[object]) -> T:
    if not any(isinstance(value, type(each)) and value == each for each in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value
