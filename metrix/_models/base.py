"""What scoring asks of a model, whichever runtime runs it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from metrix._data.source import Tokenizer
from metrix._util.files import PathLike

# One batch as a user's model takes it and returns it: an array, or any nesting of arrays.
ModelInputs: TypeAlias = Any
Outputs: TypeAlias = Any
Forward: TypeAlias = Callable[[ModelInputs], Outputs]
ModelLike: TypeAlias = Forward | PathLike

Mask: TypeAlias = NDArray[np.bool_] | None  # The positions that count, or None for all.

# The names under which a dict of inputs usually holds labels.
LABEL_KEYS = ("label", "labels", "label_ids", "target", "targets", "y")


def packed_bytes(count: int, dtype: np.dtype[Any]) -> int:
    """The size of `count` values, where those narrower than a byte share bytes."""
    bits = 8 * dtype.itemsize
    if jnp.issubdtype(dtype, jnp.integer):
        bits = jnp.iinfo(dtype).bits
    elif bits == 8 and dtype.kind != "b":
        bits = jnp.finfo(dtype).bits
    return int(-(-count * bits // 8))


@dataclasses.dataclass(frozen=True)
class Input:
    """An input that a model declares. None stands for any size, or for an undeclared shape."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    has_default: bool = False
    is_made_up: bool = False  # Whether metrix supplies that default.

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else [str(size or "any") for size in self.shape]
        return f"{self.name!r} ({self.dtype}, {' x '.join(sizes) or 'a scalar'})"


class Model(abc.ABC):
    """A function of one batch, with a size. A new runtime needs only the two abstract methods.

    Attributes:
        title: what messages and reports call it.
        files: the files that it was read from.
        is_in_files: whether they hold this very model, and not only the one that it was made from.
        gives_new_arrays: whether a call leaves the outputs of earlier calls as they are.
        predicts_tokens: whether it is known to be a language model.
        stated_bytes: the size that the user has stated, if any.
        inputs: the inputs that it declares, if it declares any.
        metadata: the notes that its file holds, by key.
        provider: the execution provider that runs it, if onnxruntime does.
        takes_devices: whether it runs where its inputs lie, so that they can be split over devices.
    """

    title = "a model in memory"
    files: Sequence[Path] = ()
    is_in_files = True
    gives_new_arrays = predicts_tokens = False
    stated_bytes: int | None = None
    inputs: tuple[Input, ...] = ()
    metadata: Mapping[str, str] = {}
    provider: str | None = None
    takes_devices = False

    @abc.abstractmethod
    def __call__(self, inputs: ModelInputs) -> Outputs:
        """The outputs for one batch."""

    @abc.abstractmethod
    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        """The size of all the weights that the model runs on, or None if that can't be known."""

    def reported_bytes(self, inputs: ModelInputs) -> int | None:
        """The size that it is ranked by."""
        return self.weight_bytes(inputs) if self.stated_bytes is None else self.stated_bytes

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Its own, if its files have one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free the memory of its weights, if a later call can load them again."""

    def on(self, provider: str) -> "Model":
        """This model on another execution provider, if onnxruntime runs it."""
        return self

    @property
    def notes(self) -> tuple[str, ...]:
        """What a report must say about how this model runs on this machine."""
        return ()


def check_length(model: Model, tokens: int, most: int | str | None) -> None:
    if most and tokens > int(most):
        raise ValueError(
            f"{model.title} reads at most {most} tokens, but got {tokens}; cut the texts with "
            f"length={most}"
        )


class Handle:
    """The base of classes that wrap a `Model`, and that can be passed in its place."""

    _model: Model
