"""A weight as it is held: packed codes, with a scale for each output channel or each block."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._util.arrays import is_on_host, namespace
from metrix._util.typing import AnyArray, HostArray
from metrix.quant._kernels import affine
from metrix.quant._kernels.formats import Format
from metrix.quant._kernels.integer import SMALLEST_SCALE, Codes, Matrices


class WeightGrid(NamedTuple):
    """The scale and the zero point of each block, shaped `(groups, blocks, channels)`.

    Only unsigned formats have zero points.
    """

    scale: AnyArray
    zero_point: AnyArray | None

    @classmethod
    def spanning(
        cls, matrices: Matrices, format: Format, block_size: int, *, use_lowest: bool = False
    ) -> Self:
        """The grid on which each block of `(groups, terms, channels)` fits.

        With `use_lowest`, the largest weight of either sign gets the lowest code. Signed integers
        of under 8 bits always do that, since they have too few codes to waste one.
        """
        xp, (groups, terms, channels) = namespace(matrices), matrices.shape
        if padding := -terms % block_size:
            matrices = xp.pad(matrices, ((0, 0), (0, padding), (0, 0)))
        blocks = matrices.reshape(groups, -1, block_size, channels)
        low, high = xp.minimum(blocks.min(axis=2), 0), xp.maximum(blocks.max(axis=2), 0)
        first, last = map(np.float32, format.limits)
        if not format.is_signed:
            scale = xp.maximum(_divide(high / 2 - low / 2, last / 2), SMALLEST_SCALE)
            return cls(scale, format.round(_divide(-low, scale)))
        if use_lowest or (format.is_integer and format.bits < 8):
            # The scale is negative if the largest weight is positive.
            scale = xp.maximum(_divide(xp.maximum(-low, high), -first), SMALLEST_SCALE)
            return cls(xp.where(high > -low, -scale, scale), None)
        return cls(xp.maximum(_divide(xp.maximum(-low, high), last), SMALLEST_SCALE), None)

    def for_each_term(self, block_size: int, terms: int) -> tuple[AnyArray, AnyArray]:
        """The scale and the zero point in shapes that broadcast against the matrices."""

        def spread(part: AnyArray) -> AnyArray:
            return part if part.shape[1] == 1 else affine.repeat_blocks(part, block_size, 1, terms)

        return spread(self.scale), 0 if self.zero_point is None else spread(self.zero_point)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """Quantized matrices of `shape`, which is `(groups, terms, channels)`.

    Attributes:
        codes: the codes, as `Format.pack` leaves them.
        scale: each block's scale, shaped `(groups, blocks, channels)`.
        zero_point: each block's zero point, packed, if the format is unsigned.
        sums: each channel's sum of codes, which an integer product needs. Others hold None.
    """

    # These fields are saved. `sums` is worked out again from the codes.
    PARTS: ClassVar = ("codes", "scale", "zero_point")

    codes: AnyArray
    scale: AnyArray
    zero_point: AnyArray | None
    sums: AnyArray | None
    format: Format = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    block_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def nearest(
        cls, matrices: Matrices, format: Format, block_size: int, grid: WeightGrid | None = None
    ) -> Self:
        """Round each weight to the nearest code. Host and traced matrices give the same codes."""
        matrices = namespace(matrices).asarray(matrices, np.float32)
        grid = grid or WeightGrid.spanning(matrices, format, block_size)
        scale, zero_point = grid.for_each_term(block_size, matrices.shape[1])
        return cls.of(format.round(_divide(matrices, scale), zero_point), grid, format, block_size)

    @classmethod
    def of(cls, codes: Matrices, grid: WeightGrid, format: Format, block_size: int) -> Self:
        """Pack codes that are already rounded."""
        zero_point = None if grid.zero_point is None else format.pack(grid.zero_point)
        packed = format.pack(codes)  # type: ignore[type-var]
        return cls(packed, grid.scale, zero_point, None, format, codes.shape, block_size)

    def to_arrays(self) -> dict[str, HostArray]:
        """Its parts on the host. Codes are given as bytes, since files lack most formats."""
        arrays = {"scale": np.asarray(self.scale)}
        for part in ("codes", "zero_point"):
            if (packed := getattr(self, part)) is not None:
                arrays[part] = np.asarray(packed).ravel().view(np.uint8)
        return arrays

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, HostArray],
        format: Format,
        shape: tuple[int, ...],
        block_size: int,
    ) -> Self:
        """The weight whose `to_arrays` these are. It raises `ValueError` if they don't fit."""
        blocks = shape[0], -(-shape[1] // block_size), shape[2]
        coded = {"codes": shape} | ({} if format.is_signed else {"zero_point": blocks})
        sizes = {part: (math.ceil(math.prod(it) * format.bits / 8),) for part, it in coded.items()}
        as_bytes = {part: (size, "uint8") for part, size in sizes.items()}
        expected = {**as_bytes, "scale": (blocks, "float32")}
        if (found := {part: (it.shape, it.dtype.name) for part, it in arrays.items()}) != expected:
            raise ValueError(f"saved weights don't fit: {format} needs {expected}, and got {found}")
        held = {
            part: arrays[part] if format.bits < 8 else arrays[part].view(format.dtype).reshape(it)
            for part, it in coded.items()
        }
        zero_point = held.get("zero_point")
        return cls(held["codes"], arrays["scale"], zero_point, None, format, shape, block_size)

    def ready_for(self, inputs: Format | None) -> Self:
        """This weight, with the sums that it needs if it is multiplied by such codes."""
        if inputs is None or not inputs.is_integer or not self._multiplies(inputs):
            return self
        return dataclasses.replace(self, sums=self._unpacked().sum(axis=1, dtype=np.int32))

    def dequantized(self) -> Array:
        """The float32 matrices that the codes stand for."""
        zero_point = self.zero_point
        if zero_point is not None:
            zero_point = self.format.unpack(zero_point, self.scale.shape).astype(jnp.float32)
        grid = WeightGrid(self.scale, zero_point)
        scale, zero_point = grid.for_each_term(self.block_size, self.shape[1])
        matrices: Array = (self._unpacked().astype(jnp.float32) - zero_point) * scale
        return matrices

    def operand(self, inputs: Format) -> Codes:
        """What codes of the format `inputs` are multiplied by: its codes, or else real numbers."""
        if not self._multiplies(inputs):
            matrices = self.dequantized()
            return Codes(matrices, jnp.ones_like(self.scale[:, 0]), matrices.sum(axis=1))
        scale = self.scale[:, 0]
        sums = jnp.zeros_like(scale) if self.sums is None else self.sums
        return Codes(self._unpacked(), scale, sums)

    def _multiplies(self, inputs: Format) -> bool:
        """Whether its codes can go into a product with such codes, and be scaled afterwards."""
        is_alike = inputs.is_integer == self.format.is_integer
        return is_alike and self.zero_point is None and self.scale.shape[1] == 1

    def _unpacked(self) -> AnyArray:
        return self.format.unpack(self.codes, self.shape)


def _divide(x: AnyArray, scale: AnyArray) -> AnyArray:
    return x / scale if is_on_host(x, scale) else affine.divide(x, scale)
