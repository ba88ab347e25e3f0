"""What batches can say of themselves in a report, and the hash that tells them from others."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from metrix._data.batch import Batch
from metrix._data.outputs import on_host
from metrix._util.trees import is_array


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Any library's tokenizer, in one form.

    Attributes:
        name: where it comes from.
        encode: a text's token ids, with no special ones added.
        decode: the text of some ids, if the tokenizer can give it.
        start: the ids that it puts before a text, such as that of the beginning of a sequence.
    """

    name: str
    encode: Callable[[str], Sequence[int]]
    decode: Callable[[list[int]], str] | None = None
    start: tuple[int, ...] = ()


class Source(abc.ABC):
    """Batches that can be read again, and that know where they come from.

    Attributes:
        description: the data and how they are prepared, in words.
        tokenizer: the one that made their ids, if they are text.
    """

    description = ""
    tokenizer: Tokenizer | None = None

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def example_name(self, index: int) -> str | None:
        """What the example at this place in the stream is called, such as its file."""
        return None


def digest(batch: Batch) -> bytes:
    """The SHA-256 of a batch's inputs, labels and mask, as far as this process holds them."""
    found = hashlib.sha256()
    for leaf in jax.tree.leaves((batch.inputs, batch.labels, batch.mask)):
        if is_array(leaf) and getattr(leaf, "is_fully_addressable", True):
            array = leaf if isinstance(leaf, np.ndarray) else on_host(leaf)
            # Libraries give the same ids in different integer types.
            array = array.astype(np.int64) if array.dtype.kind in "bi" else array
            found.update(str(array.shape).encode())
            is_plain = array.dtype.kind not in "OT"
            found.update(array.tobytes() if is_plain else ascii(array.tolist()).encode())
        elif isinstance(leaf, str | bytes | int | float):
            found.update(ascii(leaf).encode())
    return found.digest()
