"""What a text model is scored on: the next token of each position, or an embedding of the text."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, get_args

import numpy as np

from metrix._core.registry import MetricLike
from metrix._data.batch import Batch, BatchLike, read_batches
from metrix._data.outputs import on_host
from metrix._data.padding import IGNORED_LABEL, per_token, without_padding
from metrix._data.sampling import first_examples
from metrix._metrics.classification.likelihood import Perplexity
from metrix._util import checks
from metrix._util.trees import is_array
from metrix._util.typing import HostArray, PyTree

Task: TypeAlias = Literal["next_token", "embedding"]
TASKS: tuple[Task, ...] = get_args(Task)


class DeclaresInputs(Protocol):
    """A model, each of whose `inputs` has a `name` and a `has_default`."""

    inputs: tuple[Any, ...]


def task_batches(
    batches: Iterable[BatchLike],
    task: Task | None,
    run: Callable[[Batch], PyTree],
    models: Sequence[DeclaresInputs],
    max_examples: int | None = None,
) -> Iterator[Batch]:
    """The batches as `read_batches` gives them, less their padding, and with `task`'s labels.

    They are for `models`. `run` gives the outputs of one, as for `without_padding`.
    """
    checks.choice("task", task, (None, *TASKS))
    named = (_by_name(batch, models) for batch in read_batches(batches))
    texts = without_padding(named, task, run)
    return first_examples(map(_next_tokens, texts) if task == "next_token" else texts, max_examples)


def task_metrics(
    metrics: MetricLike | None, task: Task | None, from_logits: bool | None = None
) -> MetricLike | None:
    """`metrics`, or else the task's own. It raises if `from_logits` doesn't suit the task."""
    checks.choice("from_logits", from_logits, (None, True, False))
    if task == "embedding" and from_logits is not None:
        raise ValueError('from_logits= is for class scores, and task="embedding" has none; drop it')
    if metrics is None and task == "next_token":
        return Perplexity(from_logits=from_logits is not False)
    # An embedding's entries are no class scores, so labels must not bring in the accuracy.
    return [] if metrics is None and task == "embedding" else metrics


def _by_name(batch: Batch, models: Sequence[DeclaresInputs]) -> Batch:
    """The batch with a tuple of inputs as a dict, if all the models give them the same names."""
    names, *others = {tuple(it.name for it in each.inputs if not it.has_default) for each in models}
    if others or not isinstance(batch.inputs, tuple | list) or len(batch.inputs) != len(names):
        return batch
    return dataclasses.replace(batch, inputs=dict(zip(names, batch.inputs, strict=True)))


def _next_tokens(batch: Batch) -> Batch:
    """Give each position the following token as its label.

    The labels move and the logits stay, since those are thousands of times as large.
    """
    tokens = _token_ids(batch)
    is_text = per_token(batch, tokens.shape)
    scored = is_text & np.roll(is_text & (tokens != IGNORED_LABEL), -1, axis=1)
    scored[:, -1] = False
    ids: Any = batch.inputs.get("input_ids") if isinstance(batch.inputs, Mapping) else batch.inputs
    if is_array(ids) and np.shape(ids) == tokens.shape:
        is_other = (on_host(ids) != tokens) & np.roll(scored, 1, axis=1)
        if is_other.sum() > scored.sum() / 2:
            raise ValueError(
                'task="next_token" shifts the labels itself, so they must be the inputs\' own '
                "tokens or -100, but most are not; leave out labels that are shifted, and give a "
                "mask as the batch's mask="
            )
    # A token's weight and group go with the token.
    weight, group = (
        np.roll(on_host(each), -1, axis=1) if np.ndim(each) == 2 else each
        for each in (batch.weight, batch.group)
    )
    labels = np.roll(tokens, -1, axis=1)
    return dataclasses.replace(batch, labels=labels, mask=scored, weight=weight, group=group)


def _token_ids(batch: Batch) -> HostArray:
    found = batch.inputs if batch.labels is None else batch.labels
    if isinstance(found, Mapping):
        found = found.get("labels", found.get("input_ids", found))
    if not is_array(found):
        given = f"a {type(found).__name__}"
    elif (tokens := on_host(found)).ndim == 2 and tokens.dtype.kind in "iu":
        return tokens.astype(np.int64)
    else:
        given = f"{tokens.dtype} of shape {tokens.shape}"
    raise ValueError(
        'task="next_token" needs token ids shaped (sequences, tokens): as the inputs, as their '
        f"'input_ids', or as labels that are not shifted; got {given}"
    )
