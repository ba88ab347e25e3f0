"""The number formats that codes can have. To add one, add a line to `FORMATS`."""

import abc
import dataclasses
import functools
import math
import operator
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from metrix._util.arrays import namespace

# Host arrays give host results, and JAX arrays give JAX ones.
Values = TypeVar("Values", NDArray[Any], Array)

_EXPONENT_BITS = 0x7F800000


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """A type of code: its range, its rounding and its packing.

    Attributes:
        name: the name of its dtype in JAX.
        bits: the size of a packed code.
    """

    name: str
    bits: int

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @property
    def is_integer(self) -> bool:
        """Whether the codes are evenly spaced. Only such codes can have a zero point."""
        return isinstance(self, IntegerFormat)

    @property
    def is_signed(self) -> bool:
        return self.limits[0] < 0

    @property
    @abc.abstractmethod
    def limits(self) -> tuple[float, float]:
        """The least and the greatest finite code."""

    @abc.abstractmethod
    def round(self, steps: Values, zero_point: Any = 0) -> Values:
        """The nearest codes to float32 `steps`, as float32. Ties go to even, and ends saturate."""

    def pack(self, codes: Values) -> Values:
        """Codes of any type as they are held: in `dtype` or, if narrower than a byte, as bytes.

        The bytes are ONNX's: one flat array, with the earlier code of a byte in its low bits.
        """
        if self.bits >= 8:
            return codes.astype(self.dtype)
        xp, shifts = namespace(codes), self._shifts
        flat = codes.ravel().astype(np.int8).view(np.uint8) & np.uint8(2**self.bits - 1)
        grouped = xp.pad(flat, (0, -flat.size % len(shifts))).reshape(-1, len(shifts))
        columns = (grouped[:, at] << shift for at, shift in enumerate(shifts))
        packed: Values = functools.reduce(operator.or_, columns)
        return packed

    def unpack(self, packed: Values, shape: tuple[int, ...]) -> Values:
        """The codes that `pack` was given. Those narrower than a byte come back as int8."""
        if self.bits >= 8:
            return packed
        # Each code is moved to the top of its byte, so that shifting it down extends its sign.
        top = packed[:, None] << self._shifts[None, ::-1]
        codes = (top.view(np.int8) if self.is_signed else top) >> (8 - self.bits)
        flat: Values = codes.astype(np.int8).ravel()
        return flat[: math.prod(shape)].reshape(shape)

    @property
    def _shifts(self) -> NDArray[np.uint8]:
        return np.arange(0, 8, self.bits, dtype=np.uint8)


class IntegerFormat(Format):
    @property
    def limits(self) -> tuple[float, float]:
        info = jnp.iinfo(self.dtype)
        return int(info.min), int(info.max)

    def round(self, steps: Values, zero_point: Any = 0) -> Values:
        xp = namespace(steps)
        codes: Values = xp.clip(xp.rint(steps) + zero_point, *self.limits)
        return codes


@dataclasses.dataclass(frozen=True)
class SymmetricFormat(IntegerFormat):
    """Integer codes that keep within `largest` of zero, as some kernels ask of a weight."""

    largest: int

    @property
    def limits(self) -> tuple[float, float]:
        return -self.largest, self.largest


class FloatFormat(Format):
    @property
    def limits(self) -> tuple[float, float]:
        largest = float(jnp.finfo(self.dtype).max)
        return -largest, largest

    def round(self, steps: Values, zero_point: Any = 0) -> Values:
        # A cast won't do: XLA may round twice, by way of float16, or drop a cast that is undone.
        xp, info = namespace(steps), jnp.finfo(self.dtype)
        steps = xp.clip(steps, *self.limits)
        power_of_two = (steps.view(np.int32) & _EXPONENT_BITS).view(np.float32)
        spacing = xp.maximum(power_of_two, float(info.smallest_normal)) * float(info.eps)
        codes: Values = xp.rint(steps / spacing) * spacing
        return codes


FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        IntegerFormat("int8", 8),
        IntegerFormat("uint8", 8),
        IntegerFormat("int16", 16),
        IntegerFormat("uint16", 16),
        IntegerFormat("int32", 32),
        IntegerFormat("int4", 4),
        IntegerFormat("uint4", 4),
        FloatFormat("float8_e4m3fn", 8),
        FloatFormat("float8_e5m2", 8),
    )
}
INT8 = FORMATS["int8"]


def find_format(argument: str, given: object, among: dict[str, Format] = FORMATS) -> Format:
    """The format that a name or a dtype stands for. The error names the `argument`."""
    try:
        return among[np.dtype(given).name]  # type: ignore[call-overload]
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"{argument} must be one of {', '.join(among)}; got {given!r}") from None
