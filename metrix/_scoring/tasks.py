"""What a text model is scored on: the next token of each position, or an embedding of the text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeAlias, get_args

import numpy as np

from metrix._core.registry import MetricLike
from metrix._metrics.classification.likelihood import Perplexity
from metrix._models import Outputs
from metrix._scoring.batch import Batch, BatchLike, first_examples, read_batches
from metrix._scoring.outputs import on_host
from metrix._scoring.padding import IGNORED_LABEL, per_token, without_padding
from metrix._util import checks
from metrix._util.messages import Message, Option
from metrix._util.trees import is_array
from metrix._util.typing import HostArray

Task: TypeAlias = Literal["next_token", "embedding"]
TASKS: tuple[Task, ...] = get_args(Task)


def task_batches(
    batches: Iterable[BatchLike],
    task: Task | None,
    run: Callable[[Batch], Outputs],
    max_examples: int | None = None,
) -> Iterator[Batch]:
    """The batches as `read_batches` gives them, less their padding, and with `task`'s labels.

    `run` gives a model's outputs, as for `without_padding`.
    """
    checks.choice("task", task, (None, *TASKS))
    texts = without_padding(read_batches(batches), task, run)
    return first_examples(map(_next_tokens, texts) if task == "next_token" else texts, max_examples)


def task_metrics(
    metrics: MetricLike | None, task: Task | None, from_logits: bool | None = None
) -> MetricLike | None:
    """`metrics`, or else the task's own."""
    if metrics is None and task == "next_token":
        return Perplexity(from_logits=from_logits is not False)
    # An embedding's entries are no class scores, so labels must not bring in the accuracy.
    return [] if metrics is None and task == "embedding" else metrics


def _next_tokens(batch: Batch) -> Batch:
    """Give each position the following token as its label.

    The labels move and the logits stay, since those are thousands of times as large.
    """
    tokens = _token_ids(batch)
    is_text = per_token(batch, tokens.shape)
    scored = is_text & np.roll(is_text & (tokens != IGNORED_LABEL), -1, axis=1)
    scored[:, -1] = False
    # A token's weight and group go with the token.
    weight, group = (
        np.roll(on_host(each), -1, axis=1) if np.ndim(each) == 2 else each
        for each in (batch.weight, batch.group)
    )
    return Batch(batch.inputs, np.roll(tokens, -1, axis=1), mask=scored, weight=weight, group=group)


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
