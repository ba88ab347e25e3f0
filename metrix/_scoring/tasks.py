"""What a text model is scored on: the next token of each position, or an embedding of the text."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from metrix._core.registry import MetricLike
from metrix._metrics.classification.likelihood import Perplexity
from metrix._scoring.batch import Batch, BatchLike, read_batches
from metrix._scoring.outputs import on_host
from metrix._util import checks
from metrix._util.messages import Message, Option
from metrix._util.trees import is_array
from metrix._util.typing import HostArray

Task: TypeAlias = Literal["next_token", "embedding"]
TASKS: tuple[Task, ...] = get_args(Task)

_IGNORED_LABEL = -100  # Hugging Face and PyTorch both mark a token that is not scored with this.


def task_batches(
    batches: Iterable[BatchLike], task: Task | None, max_examples: int | None = None
) -> Iterator[Batch]:
    """The batches as `read_batches` gives them, with the labels and masks that `task` implies."""
    if checks.choice("task", task, (None, *TASKS)) is not None:
        texts = map(_without_padding, read_batches(batches))
        batches = map(_next_tokens, texts) if task == "next_token" else texts
    return read_batches(batches, max_examples)


def task_metrics(
    metrics: MetricLike | None, task: Task | None, from_logits: bool | None = None
) -> MetricLike | None:
    """`metrics`, or else the task's own."""
    if metrics is None and task == "next_token":
        return Perplexity(from_logits=from_logits is not False)
    # An embedding's entries are no class scores, so labels must not bring in the accuracy.
    return [] if metrics is None and task == "embedding" else metrics


def _without_padding(batch: Batch) -> Batch:
    if not isinstance(batch.inputs, Mapping) or "attention_mask" not in batch.inputs:
        return batch
    attended = on_host(batch.inputs["attention_mask"]) != 0
    return dataclasses.replace(batch, mask=attended & _per_token(batch, attended.shape))


def _next_tokens(batch: Batch) -> Batch:
    """Give each position the following token as its label.

    The labels move and the logits stay, since those are thousands of times as large.
    """
    tokens = _token_ids(batch)
    is_text = _per_token(batch, tokens.shape)
    scored = is_text & np.roll(is_text & (tokens != _IGNORED_LABEL), -1, axis=1)
    scored[:, -1] = False
    weight = batch.weight
    if np.ndim(weight) == 2:  # A token's weight goes with the token.
        weight = np.roll(on_host(weight), -1, axis=1)
    return dataclasses.replace(
        batch, labels=np.roll(tokens, -1, axis=1), mask=scored, weight=weight
    )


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
    remedy = (
        " needs token ids shaped (sequences, tokens): as the inputs, as their 'input_ids', or as "
        f"labels that are not shifted; got {given}"
    )
    raise ValueError(Message(Option("task", "next_token"), remedy))


def _per_token(batch: Batch, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """The batch's own mask, which may have one entry for each sequence, for each token."""
    mask = np.atleast_1d(True if batch.mask is None else on_host(batch.mask) != 0)
    if mask.ndim > len(shape) or any(
        a not in (1, b) for a, b in zip(mask.shape, shape, strict=False)
    ):
        raise ValueError(f"a batch has tokens of shape {shape}, but a mask of shape {mask.shape}")
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)
