"""A batch of examples, and how users' iterables of them are read."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import PartitionSpec
from numpy.typing import NDArray

from metrix._data.outputs import on_host
from metrix._engine.clusters import cluster_ids
from metrix._engine.convert import by_example, from_torch, holds_numbers
from metrix._engine.padding import pad_batch
from metrix._util.trees import is_array, map_in_order, ordered
from metrix._util.typing import ArrayLike, PyTree
from metrix.inputs._layout import narrowed

NO_EXAMPLES = "batches is empty, wholly masked, or an iterator that was already used up"
_ONE_BATCH = "for a single batch, pass [(inputs, labels)]"


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs, with what a metric's `update` needs to judge the outputs.

    A dict of inputs goes to the model whole. Without a `task`, pass `(batch, batch["labels"])` to
    score its labels. A row counts as an example if the mask keeps any of its tokens. The arrays may
    be sharded over a mesh.

    Where a model's outputs are by token, the padding that an input named `attention_mask` marks is
    left out. The padding is also moved behind each text, with the labels and the other arrays that
    have an entry for each token. So a model that counts positions from the start of a row scores a
    text alike whichever side it was padded on. To see whether the outputs are by token, metrix runs
    the model once more on one batch. With `task="next_token"`, the inputs may also be a plain array
    of ids, and tokens that `mask` drops from the start of a row are then padding.

    If a mask among the inputs may or may not fit the outputs, that is an error, which `mask`
    settles. That is so for a mask under another name or in a tuple, one with more than two axes,
    and outputs of another length, such as a speech model's frames. It is also so for an
    encoder-decoder's `decoder_attention_mask`. Its labels need no shift, so give it no `task`, and
    score it by `Perplexity(from_logits=True, ignore_label=-100)`.

    Args:
        inputs: an array or a pytree of arrays, with one example for each index of the first axis.
        labels: the right answers, if there are any. A dict serves metrics with `label_names`.
        mask: zero for the examples, or the tokens within them, that are to be left out.
        weight: how much each row counts, shaped like a mask.
        group: each row's group for `PerGroup`, shaped like a mask.
        cluster: an integer or a string for each example. Intervals treat the examples that share
            one, such as the chunks of a document, as a unit, in whichever batches they lie.

    >>> import metrix
    >>> padded = Batch(np.eye(3), np.array([0, 1, -100]), mask=[1, 1, 0])
    >>> metrix.score(lambda x: x, [padded]).num_examples
    2
    """

    inputs: PyTree
    labels: ArrayLike = None
    _: dataclasses.KW_ONLY
    mask: ArrayLike = None
    weight: ArrayLike = None
    group: ArrayLike = None
    cluster: ArrayLike = None


# A `Batch`, a pair `(inputs, labels)`, or inputs alone: an array, a mapping or a sequence of one.
BatchLike: TypeAlias = Batch | tuple[PyTree, ArrayLike] | PyTree


def read_batches(batches: Iterable[BatchLike]) -> Iterator[Batch]:
    """Each batch that has rows, as a `Batch`."""
    if isinstance(batches, str | Mapping) or is_array(batches) or not is_iterable(batches):
        raise TypeError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; {_ONE_BATCH}"
        )
    if isinstance(batches, tuple) and len({x.ndim for x in batches if is_array(x)}) > 1:
        raise TypeError(f"batches must be an iterable of batches, not one batch; {_ONE_BATCH}")
    return (batch for batch in map(_as_batch, batches) if num_rows(batch))


def num_rows(batch: Batch) -> int:
    """The length of the batch's first axis, masked rows included."""
    if _lists_examples(batch):
        return len(batch.inputs)
    inputs, labels = (
        [int(leaf.shape[0]) for leaf in jax.tree.leaves(ordered(tree)) if _has_rows(leaf)]
        for tree in (batch.inputs, batch.labels)
    )
    # An input may be shared by all rows, so one that is as long as the labels is preferred.
    like_labels = [size for size in inputs if size in labels]
    return (like_labels or [size for size in inputs if size != 1] or inputs)[0]


def kept_rows(batch: Batch) -> NDArray[np.bool_]:
    """For each row, whether it is an example: whether the mask keeps any part of it."""
    rows = num_rows(batch)
    if batch.mask is None:
        return np.ones(rows, bool)
    mask = np.atleast_1d(np.asarray(from_torch(batch.mask, "mask"))) != 0
    if len(mask) not in (1, rows):
        raise ValueError(f"a batch has {rows} rows of inputs, but its mask has shape {mask.shape}")
    return np.broadcast_to(mask.any(axis=tuple(range(1, mask.ndim))), rows)


def count_examples(batch: Batch) -> int:
    return int(kept_rows(batch).sum())


def take_rows(batch: Batch, rows: slice | NDArray[np.intp]) -> Batch:
    """The batch of only these rows. Arrays that all rows share are kept whole."""
    total = num_rows(batch)

    def take(leaf: ArrayLike) -> ArrayLike:
        return picked(leaf, rows) if _has_rows(leaf) and leaf.shape[0] == total else leaf

    def take_tokens(leaf: ArrayLike) -> ArrayLike:
        if not (_has_rows(leaf) and len(leaf) > total and len(leaf) % total == 0):
            return take(leaf)
        return picked(leaf, np.arange(len(leaf)).reshape(total, -1)[rows].ravel())

    # Labels may be flattened, with the tokens of one row after those of another.
    labels = map_in_order(take_tokens, _with_columns(batch.labels))
    taken = map_in_order(take, vars(batch) | {"labels": None}) | {"labels": labels}
    if _lists_examples(batch):
        taken["inputs"] = [batch.inputs[row] for row in np.arange(total)[rows]]
    return Batch(**taken)


def even_rows(batch: Batch, rows: NDArray[np.intp], shares: int | None = None) -> Batch:
    """`take_rows`, with masked copies of the last row until the rows divide into `shares`.

    By default that is how many ways the inputs are split on a mesh with explicit axes, since a
    model may refuse inputs that are split in another way.
    """
    if shares is None:
        split = (x for x in jax.tree.leaves(batch.inputs) if _is_split_explicitly(x))
        shares = math.lcm(*(len(x) // x.sharding.shard_shape(x.shape)[0] for x in split))
    rows, is_real = pad_batch(rows, shares)
    batch = take_rows(batch, rows)
    if is_real.all():
        return batch
    mask = None if batch.mask is None else on_host(batch.mask)
    return dataclasses.replace(batch, mask=narrowed(mask, is_real))


def picked(array: ArrayLike, index: object) -> ArrayLike:
    """`array[index]`, also on a mesh with explicit axes, where JAX won't choose a sharding."""
    if not _is_split_explicitly(array):
        return array[index]
    part, own = np.asarray(array)[index], array.sharding  # type: ignore[call-overload]
    try:
        return jax.device_put(part, own)
    except ValueError:  # These rows don't divide among the devices.
        return jax.device_put(part, own.update(spec=PartitionSpec()))


def with_host_labels(batch: Batch) -> Batch:
    """The batch with NumPy copies of everything but its inputs."""
    labels = _with_columns(batch.labels)
    rest = map_in_order(on_host, vars(batch) | {"inputs": None, "labels": labels})
    return Batch(**rest | {"inputs": batch.inputs})


def _as_batch(item: BatchLike) -> Batch:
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
    given = vars(item) | {"labels": by_example(item.labels), "cluster": None}
    fields = {name: _from_column(value) for name, value in given.items()}
    if not any(map(_has_rows, jax.tree.leaves(fields["inputs"]))):
        raise TypeError(f"a batch's inputs must hold an array with a batch axis; {_ONE_BATCH}")
    batch = Batch(**fields)
    return batch if item.cluster is None else _with_clusters(batch, item.cluster)


def _with_clusters(batch: Batch, given: ArrayLike) -> Batch:
    """The batch with a number for each example's cluster. One id alone is that of them all."""
    ids, rows = np.asarray(cluster_ids(given)), num_rows(batch)
    if ids.ndim and (len(ids), ids.size) != (rows, rows):
        raise ValueError(
            f"a batch has {rows} examples, but its cluster has shape {ids.shape}; give one id for "
            "each example, whose tokens stay together in any case"
        )
    return dataclasses.replace(batch, cluster=np.resize(ids, rows))


def _from_column(value: ArrayLike) -> ArrayLike:
    """Make an array of a pandas column or a list of numbers, so that rows can be picked."""
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        value = dict(value)  # JAX can't look into other mappings, such as a tokenizer's output.
        if "input_ids" in value and not any(map(_has_rows, jax.tree.leaves(value))):
            raise TypeError(
                "a tokenizer's output must hold arrays; call the tokenizer with padding=True and "
                'return_tensors="np"'
            )
        return value
    is_numbers = isinstance(value, list | tuple) and not any(map(_has_rows, jax.tree.leaves(value)))
    return np.asarray(value) if is_numbers or hasattr(value, "iloc") else value


def _with_columns(labels: ArrayLike) -> ArrayLike:
    """A dict of labels with its lists of texts or of dicts as arrays."""
    return {key: by_example(x) for key, x in labels.items()} if type(labels) is dict else labels


def _lists_examples(batch: Batch) -> bool:
    """Whether the inputs are an array for each label, such as pictures or sounds of many sizes.

    Otherwise a list holds a model's several inputs, each of which has a row for each label.
    """
    inputs, labels = batch.inputs, batch.labels
    if not (isinstance(inputs, list | tuple) and _has_rows(labels)) or holds_numbers(labels):
        return False
    if not inputs or len(inputs) != len(labels) or not all(map(_has_rows, inputs)):
        return False
    # Three pictures of three channels each would pass for three inputs.
    return all(x.ndim == 3 for x in inputs) or len(inputs[0]) != len(labels)


def is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_split_explicitly(leaf: ArrayLike) -> bool:
    return isinstance(leaf, jax.Array) and any(jax.typeof(leaf).sharding.spec)


def _has_rows(value: ArrayLike) -> bool:
    return is_array(value) and len(value.shape) > 0
