"""Finds the padding in batches of texts, so that each text is scored as it would be alone."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._models import Inputs, Outputs
from metrix._models.activations import Mask
from metrix._scoring.batch import Batch, kept_rows, num_rows, picked
from metrix._scoring.outputs import main_output, on_host
from metrix._util.messages import Message, Option
from metrix._util.trees import is_array, map_in_order
from metrix._util.typing import ArrayLike, Shape

IGNORED_LABEL = -100  # Hugging Face and PyTorch both mark a token that is not scored with this.
_ATTENTION = "attention_mask"


def without_padding(
    batches: Iterable[Batch], task: str | None, run: Callable[[Batch], Outputs]
) -> Iterator[Batch]:
    """The batches with their padding masked and behind the texts, if outputs are by token.

    Only a model's outputs tell whether they are, so `run` is called once, on a padded batch.
    """
    by_token = True if task == "next_token" else None
    for batch in batches:
        is_text = _text(batch, task)
        if is_text is not None and task:
            batch = _masked(batch, is_text)
        if by_token is None and _masks_with_zeros(batch, is_text, task):
            by_token = _is_by_token(batch, run(batch), is_text, task)
        if by_token and is_text is not None and (task or not _masks_otherwise(batch, is_text)):
            batch = _masked(batch, is_text)
            if task or _has_token_labels(batch, is_text):
                batch = _text_first(batch, is_text)
        yield batch


def attended(inputs: Inputs) -> Mask:
    """Which tokens the inputs' `attention_mask` keeps, if they have one."""
    mask = inputs.get(_ATTENTION) if isinstance(inputs, Mapping) else None
    return on_host(mask) != 0 if len(getattr(mask, "shape", ())) == 2 else None


def position_mask(batch: Batch) -> Mask:
    """The positions that count in calibration, if not all do."""
    if np.ndim(batch.mask) < 2:
        rows, is_text = kept_rows(batch), attended(batch.inputs)
        if is_text is not None:
            return is_text & rows[:, None]
        return None if rows.all() else rows
    mask = on_host(batch.mask) != 0
    return np.broadcast_to(mask, (num_rows(batch), *mask.shape[1:]))


def per_token(batch: Batch, shape: Shape) -> NDArray[np.bool_]:
    """The batch's own mask, which may have one entry for each sequence, for each token."""
    mask = np.atleast_1d(True if batch.mask is None else on_host(batch.mask) != 0)
    if mask.ndim > len(shape) or any(
        a not in (1, b) for a, b in zip(mask.shape, shape, strict=False)
    ):
        raise ValueError(f"a batch has tokens of shape {shape}, but a mask of shape {mask.shape}")
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def _text(batch: Batch, task: str | None) -> Mask:
    """The tokens that are not padding. Without an `attention_mask`, a task goes by the batch's."""
    is_text = attended(batch.inputs)
    if is_text is None and task and np.ndim(batch.mask) == 2 and len(batch.mask) == num_rows(batch):
        # A token that is masked in mid-text is still the context of those after it.
        return np.logical_or.accumulate(on_host(batch.mask) != 0, axis=1)
    return is_text


def _masks_with_zeros(batch: Batch, is_text: Mask, task: str | None) -> dict[str, Shape]:
    """The name and the shape of each mask of tokens that may mark padding."""
    found = {} if is_text is None or is_text.all() else {_ATTENTION: is_text.shape}
    if is_text is None and not task and batch.mask is None and isinstance(batch.inputs, Mapping):
        masks = {k: x for k, x in batch.inputs.items() if str(k).lower().endswith("mask")}
        masks = {k: on_host(x) for k, x in masks.items() if is_array(x) and len(x.shape) == 2}
        found = {name: x.shape for name, x in masks.items() if x.any() and not x.all()}
    return found


def _is_by_token(batch: Batch, outputs: Outputs, is_text: Mask, task: str | None) -> bool:
    """Whether the outputs have an entry for each token of `is_text`. If in doubt, it raises."""
    shape, labels = tuple(main_output(outputs).shape), getattr(batch.labels, "shape", None)
    names = [*(batch.inputs if isinstance(batch.inputs, Mapping) else ())]
    names += outputs if isinstance(outputs, Mapping) else ()
    if any(str(name).startswith(("decoder_", "encoder_last_")) for name in names):
        # An encoder's mask says nothing about its decoder's tokens, however many those are.
        inputs = {k: x for k, x in batch.inputs.items() if k != _ATTENTION}
        batch, is_text = dataclasses.replace(batch, inputs=inputs), None
    for name, tokens in _masks_with_zeros(batch, is_text, task).items():
        is_flat = shape[:1] == (math.prod(tokens),) and tokens[1] > 1
        fits = is_flat or (len(shape) > 2 and tokens in (shape[:2], labels))
        if fits and name == _ATTENTION:
            return True
        # A classifier may have as many classes as there are tokens, and a model may drop a token.
        is_shifted = len(shape) > 2 and shape[:2] == (tokens[0], tokens[1] - 1)
        may_fit = fits or is_shifted or (shape == tokens and labels != tokens[:1])
        if may_fit and not task and not _marks_its_padding(batch):
            raise ValueError(
                Message(
                    f"{name} may mark padding in the outputs, which have shape {shape}; give the "
                    "positions that count as the batch's ",
                    Option("mask"),
                    ", or all ones if every position does",
                )
            )
    return False


def _marks_its_padding(batch: Batch) -> bool:
    ignores = is_array(batch.labels) and np.any(on_host(batch.labels) == IGNORED_LABEL)
    return batch.mask is not None or bool(ignores)


def _masks_otherwise(batch: Batch, is_text: NDArray[np.bool_]) -> bool:
    """Whether the batch's own mask is of other tokens, or keeps padding on purpose."""
    if np.ndim(batch.mask) < 2:
        return False
    mask = on_host(batch.mask) != 0
    return mask.shape != is_text.shape or bool((mask & ~is_text).any())


def _has_token_labels(batch: Batch, is_text: NDArray[np.bool_]) -> bool:
    """Whether any labels can move with the tokens. Others may be positions, as an answer's are."""
    shapes = (tuple(np.shape(leaf)) for leaf in jax.tree.leaves(batch.labels))
    return all(each[:2] == is_text.shape or each[:1] == (is_text.size,) for each in shapes)


def _masked(batch: Batch, is_text: NDArray[np.bool_]) -> Batch:
    return dataclasses.replace(batch, mask=is_text & per_token(batch, is_text.shape))


def _text_first(batch: Batch, is_text: NDArray[np.bool_]) -> Batch:
    """Move each row's padding to its end. Many models count positions from a row's first entry."""
    rows, order = np.arange(len(is_text))[:, None], np.argsort(~is_text, axis=1, kind="stable")
    if (order == np.arange(is_text.shape[1])).all():
        return batch

    def moved(leaf: ArrayLike) -> ArrayLike:
        shape = tuple(leaf.shape) if is_array(leaf) else ()
        if shape[:2] == is_text.shape:
            return picked(leaf, (rows, order))
        is_flat = shape[:1] == (is_text.size,)
        return picked(leaf, (rows * is_text.shape[1] + order).ravel()) if is_flat else leaf

    return Batch(**map_in_order(moved, vars(batch)))
