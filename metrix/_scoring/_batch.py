"""A batch of examples, and the one reader of users' iterables of them."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._util.messages import Message, Option
from metrix._util.trees import is_array, map_in_order, ordered

NO_EXAMPLES = "batches is empty, wholly masked, or an iterator that was already used up"
_LABEL_KEYS = ("label", "labels", "label_ids", "target", "targets", "y")
_ONE_BATCH = "for a single batch, pass [(inputs, labels)]"


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs, with what a metric's `update` needs to judge the outputs.

    `inputs` is an array or a pytree of arrays, with one example for each index of the first axis.
    """

    inputs: Any
    labels: Any = None
    _: dataclasses.KW_ONLY
    mask: Any = None
    weight: Any = None
    group: Any = None


def read_batches(batches: Iterable[Any], max_examples: int | None = None) -> Iterator[Batch]:
    """Each batch that has rows, as a `Batch`, until `max_examples` unmasked ones have been given.

    A batch is a `Batch`, a pair `(inputs, labels)`, or inputs alone: an array, a mapping or a
    sequence of one. No batch is drawn from `batches` beyond the last that is needed.
    """
    if isinstance(batches, str | Mapping) or is_array(batches) or not is_iterable(batches):
        raise TypeError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; {_ONE_BATCH}"
        )
    if max_examples is not None and not (
        isinstance(max_examples, numbers.Integral) and max_examples > 0
    ):
        raise ValueError(f"max_examples must be a positive integer or None; got {max_examples!r}")
    normalised = (batch for batch in map(_as_batch, batches) if num_rows(batch))
    return normalised if max_examples is None else _first_examples(normalised, max_examples)


def num_rows(batch: Batch) -> int:
    """The length of the batch's first axis, masked rows included."""
    inputs, labels = (
        [int(leaf.shape[0]) for leaf in jax.tree.leaves(ordered(tree)) if _has_rows(leaf)]
        for tree in (batch.inputs, batch.labels)
    )
    # Some inputs may be shared by all rows. The labels tell which are not.
    like_labels = [size for size in inputs if size in labels]
    return (like_labels or [size for size in inputs if size != 1] or inputs)[0]


def kept_rows(batch: Batch) -> NDArray[np.bool_]:
    """For each row, whether it is an example: whether the mask keeps any part of it."""
    rows = num_rows(batch)
    if batch.mask is None:
        return np.ones(rows, bool)
    mask = np.atleast_1d(np.asarray(batch.mask)) != 0
    if len(mask) not in (1, rows):
        raise ValueError(f"a batch has {rows} rows of inputs, but its mask has shape {mask.shape}")
    return np.broadcast_to(mask.any(axis=tuple(range(1, mask.ndim))), rows)


def take_rows(batch: Batch, rows: slice | NDArray[np.intp]) -> Batch:
    """The batch of only these rows. Arrays that all rows share are kept whole."""
    total = num_rows(batch)

    def take(leaf: Any) -> Any:
        return leaf[rows] if _has_rows(leaf) and leaf.shape[0] == total else leaf

    def take_tokens(leaf: Any) -> Any:
        if not (_has_rows(leaf) and len(leaf) > total and len(leaf) % total == 0):
            return take(leaf)
        return leaf[np.arange(len(leaf)).reshape(total, -1)[rows].ravel()]

    # Labels may have the rows' tokens along one axis.
    labels = map_in_order(take_tokens, batch.labels)
    return Batch(**map_in_order(take, vars(batch) | {"labels": None}) | {"labels": labels})


def overlooked(batch: Batch, judged_shape: tuple[int, ...]) -> Iterator[str]:
    """Notes on entries of a dict of inputs that the caller may expect to be used, but are not.

    `judged_shape` is the shape of the array whose positions count as data.
    """
    for name, value in batch.inputs.items() if isinstance(batch.inputs, Mapping) else ():
        # They can't be used unasked: a language model's "labels" are not yet shifted, for example.
        if batch.labels is None and name in _LABEL_KEYS:
            yield (
                f"The batches have no labels, since a dict goes to the model whole. To take "
                f"metrics on its {name!r}, pass each batch as (batch, batch[{name!r}])."
            )
        is_mask = "mask" in str(name).lower() and is_array(value) and len(value.shape) == 2
        has_tokens = is_mask and tuple(value.shape) == judged_shape[:2]
        if batch.mask is None and has_tokens and not bool(value.all()):
            yield Message(
                f"Positions where {name} is 0 count as data. If they are padding, give it as ",
                Option("mask"),
                " to leave them out.",
            )


def _first_examples(batches: Iterator[Batch], wanted: int) -> Iterator[Batch]:
    for batch in batches:
        kept = np.flatnonzero(kept_rows(batch))
        yield take_rows(batch, slice(kept[wanted - 1] + 1)) if len(kept) > wanted else batch
        wanted -= len(kept)
        if wanted <= 0:
            return


def _as_batch(item: Any) -> Batch:
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        item = Batch(*item)
    elif is_array(item) or isinstance(item, Mapping):
        item = Batch(item)
    elif not isinstance(item, Batch):
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise TypeError(
            "a batch is (inputs, labels) or metrix.Batch(inputs, labels, mask=...), "
            f"not a {type(item).__name__}{size}; several inputs go in one tuple or dict"
        )
    fields = {name: _from_column(value) for name, value in vars(item).items()}
    if not any(map(_has_rows, jax.tree.leaves(fields["inputs"]))):
        raise TypeError(f"a batch's inputs must hold an array with a batch axis; {_ONE_BATCH}")
    return Batch(**fields)


def _from_column(value: Any) -> Any:
    """Make an array of a pandas column or a list of numbers, so that rows can be picked."""
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        return dict(value)  # Such as a tokenizer's output, which JAX cannot look into.
    is_numbers = isinstance(value, list | tuple) and not any(map(_has_rows, jax.tree.leaves(value)))
    return np.asarray(value) if is_numbers or hasattr(value, "iloc") else value


def is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _has_rows(value: Any) -> bool:
    return is_array(value) and len(value.shape) > 0
