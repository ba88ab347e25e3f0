"""What every kind of input has in common. A new kind subclasses `Inputs` and `Rows`."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import ClassVar, Self, TypeAlias, TypeVar, cast

from jax import Array

from metrix._kernels import wide
from metrix._util.arrays import namespace, xp
from metrix._util.typing import AnyArray, ArrayLike, Shape
from metrix.accumulators import Weights
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout

T = TypeVar("T")

Encoder: TypeAlias = Callable[[ArrayLike, ArrayLike], tuple[ArrayLike, ArrayLike]]


class Inputs(abc.ABC):
    """A kind of input. Subclasses are frozen dataclasses, so that equal kinds share their work."""

    # A cause that is a fault only if all rows have it. Such rows are counted for it, but kept.
    cause_if_in_all: ClassVar[Cause | None] = None

    @property
    def cost_on_numpy(self) -> int:
        """What NumPy takes for each predicted number, as a multiple of one class score."""
        return 16

    @abc.abstractmethod
    def layout(self, arrays: Arrays) -> Layout:
        """How a batch lines up. Raises `ValueError`, naming what would fit, if it doesn't."""

    @abc.abstractmethod
    def rows(self, batch: "TracedBatch", layout: Layout) -> "Rows":
        """The rows of a batch, without their weights yet."""

    def flat(self) -> Self:
        """This kind, for a batch that has been flattened to one axis of rows."""
        return self

    def explain(self, cause: Cause) -> str:
        """What was wrong with a row that was set aside, and what to do about it."""
        return cause.explanation

    def name_of(self, cause: Cause) -> str:
        """The key under which `invalid_counts` gives the rows that were set aside."""
        return "bad_prediction" if cause is Cause.BAD_PREDICTION else cause.name.lower()

    @property
    def why_on_host(self) -> str | None:
        """Why such inputs cannot be passed to `accumulate` inside `jit`, if they cannot."""
        return None

    @property
    def encoder(self) -> Encoder | None:
        """Turns labels and predictions that are not numbers, such as strings, into arrays.

        It runs on the host, before anything else. Metrics with equal encoders share one call.
        """
        return None

    @property
    def needs_labels(self) -> bool:
        return True

    @property
    def reads_labels(self) -> bool:
        return self.needs_labels

    @property
    def padded_axes(self) -> Shape:
        """The axes of a flat batch that may be padded, since `Arrays.width` is heeded for them."""
        return ()


@dataclasses.dataclass
class TracedBatch:
    """A batch inside a compiled program.

    Args:
        arrays: the batch.
        readers: every kind of input that reads these labels and predictions, with its layout and
            its own mask.
        cache: what those readers have worked out, so that they share it.
        is_on_cpu: whether the program is for a CPU, or None if that is not known yet.
    """

    arrays: Arrays
    readers: list[tuple[Inputs, Layout, AnyArray]]
    cache: dict[Hashable, object]
    is_on_cpu: bool | None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = make()
        return cast(T, self.cache[key])


def unmasked(mask: AnyArray, layout: Layout, like: AnyArray) -> Array:
    """For each row, or each of its items if it has those, whether the mask keeps it."""
    if isinstance(mask, wide.WordPairs):
        mask = ~wide.equals(mask, 0)
    mask = namespace(like).asarray(True if mask is None else mask, bool)
    return xp.ravel(layout.spread_mask(mask))


class Rows(abc.ABC):
    """A batch as a flat list of rows. Those that `weights` doesn't keep may hold anything."""

    weights: Weights
    # Each row's group, for a metric that has groups.
    group: Array
    # Each row's cluster, or its example's number inverted, for a metric that has intervals.
    cluster: Array
    # For rows of items, which items are neither masked nor ignored.
    present: Array

    def __init__(self, batch: TracedBatch, layout: Layout) -> None:
        self._batch, self._layout = batch, layout

    @abc.abstractmethod
    def faults(self) -> dict[Cause, Array]:
        """The rows with each fault that these rows can have."""

    def has_label(self, label: float) -> tuple[Array, Array | None]:
        """The rows with only this label, and for rows of several labels, those with any of it."""
        return wide.equals(self._batch.arrays.labels, label).ravel(), None

    def with_items(self, present: Array) -> Self:
        rows = copy.copy(self)
        rows.present = present
        return rows

    def with_weights(self, weights: Weights) -> Self:
        rows = copy.copy(self)
        rows.weights = weights
        return rows
