"""Finds the padding in batches of texts, so that each text is scored as it would be alone."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np
from numpy.typing import NDArray

from metrix._data.batch import Batch, kept_rows, num_rows, picked
from metrix._data.outputs import main_output, on_host
from metrix._util.trees import is_array, map_in_order
from metrix._util.typing import ArrayLike, HostArray, PyTree, Shape

IGNORED_LABEL = -100  # Hugging Face and PyTorch both mark a token that is not scored with this.
_ATTENTION = "attention_mask"
_UNUSUAL = f"this form of {_ATTENTION}"


def without_padding(
    batches: Iterable[Batch], task: str | None, run: Callable[[Batch], PyTree]
) -> Iterator[Batch]:
    """The batches with their padding masked and behind the texts, if outputs are by token.

    Only a model's outputs tell whether they are, so `run` is called once, on a padded batch.
    """
    by_token = None
    for batch in batches:
        is_text = _text(batch, task)
        if is_text is not None and task:
            batch = _masked(batch, is_text)
        if by_token is None:
            masks = _masks(batch, is_text)
            may_decode = task == "next_token" and ("labels" in masks or _has_decoder(batch.inputs))
            if may_decode or not all(mask.all() for mask in masks.values()):
                by_token = _is_by_token(batch, run(batch), masks, task)
        if by_token and is_text is not None and (task or not _masks_otherwise(batch, is_text)):
            batch = _masked(batch, is_text)
            if task or _has_token_labels(batch, is_text):
                batch = _text_first(batch, is_text)
        yield batch


def attended(inputs: PyTree) -> HostArray | None:
    """Which tokens the inputs' `attention_mask` keeps, if they have one of the usual form."""
    mask = _attention_mask(inputs)
    return mask != 0 if mask.ndim == 2 and not (mask < 0).any() else None


def _attention_mask(inputs: PyTree) -> HostArray:
    mask = inputs.get(_ATTENTION) if isinstance(inputs, Mapping) else None
    return on_host(mask) if is_array(mask) else np.ones(())


def position_mask(batch: Batch) -> HostArray | None:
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


def _text(batch: Batch, task: str | None) -> HostArray | None:
    """The tokens that are not padding. Without an `attention_mask`, a task goes by the batch's."""
    is_text = attended(batch.inputs)
    if is_text is not None and not is_text.any() and np.ndim(batch.mask) == 2:
        is_text = None  # A mask that is added to the scores is all zeros if nothing is padded.
    can_move = is_text is None and task and _attention_mask(batch.inputs).ndim <= 2
    if can_move and np.ndim(batch.mask) == 2 and len(batch.mask) == num_rows(batch):
        # A token that is masked in mid-text is still the context of those after it.
        return np.logical_or.accumulate(on_host(batch.mask) != 0, axis=1)
    return is_text


def _masks(batch: Batch, is_text: HostArray | None) -> dict[str, NDArray[np.bool_]]:
    """By name, the tokens that are kept by `is_text`, and by each input that may mark padding."""
    found = {} if is_text is None else {_ATTENTION: is_text}
    if is_text is None and (mask := _attention_mask(batch.inputs)).ndim >= 2:
        # It is added to the scores, or has axes for heads and queries. No query attends to padding.
        kept = mask != 0 if mask.max() > 0 else mask == 0
        tokens = kept.shape[-1] if kept.shape[-1] > 1 else kept[0].size
        found[_UNUSUAL] = kept.reshape(len(kept), -1, tokens).any(axis=1)
    for name, matrix, has_name in _matrices(batch.inputs):
        if name == "labels":
            found[name] = on_host(matrix) != IGNORED_LABEL
        elif name != _ATTENTION and (name.lower().endswith("mask") or not has_name):
            mask = on_host(matrix)
            # Without a name, only a mask's form tells it from data: ones on one side of each row.
            if mask.any() and (has_name or _is_one_sided(mask)):
                found[name] = mask != 0
    return found


def _matrices(inputs: PyTree, path: str = "") -> Iterator[tuple[str, ArrayLike, bool]]:
    """The inputs with two axes, each with its path, and whether that ends in a name."""
    inputs = inputs._asdict() if hasattr(inputs, "_asdict") else inputs
    if isinstance(inputs, Mapping):
        for key, each in inputs.items():
            yield from _matrices(each, f"{path}.{key}" if path else str(key))
    elif isinstance(inputs, tuple | list):
        for index, each in enumerate(inputs):
            yield from _matrices(each, f"{path or 'inputs'}[{index}]")
    elif path and is_array(inputs) and len(inputs.shape) == 2:
        yield path, inputs, not path.endswith("]")


def _is_one_sided(mask: HostArray) -> bool:
    ones = mask == 1
    starts_at_an_end = ones[:, 0].all() or ones[:, -1].all()
    return bool(starts_at_an_end and (mask == ones).all() and (np.diff(ones).sum(1) <= 1).all())


def _has_decoder(*trees: object) -> bool:
    """Whether inputs or outputs are named as those of Hugging Face's encoder-decoders are."""
    names = (name for tree in trees if isinstance(tree, Mapping) for name in tree)
    return any(str(name).startswith(("decoder_", "encoder_last_")) for name in names)


def _is_by_token(
    batch: Batch, outputs: PyTree, masks: Mapping[str, NDArray[np.bool_]], task: str | None
) -> bool:
    """Whether the outputs have an entry for each token of the texts. If in doubt, it raises."""
    shape, labels = tuple(main_output(outputs).shape), getattr(batch.labels, "shape", None)
    if _has_decoder(batch.inputs, outputs):
        if task == "next_token":
            raise ValueError(
                'task="next_token" is for models without an encoder. Leave it out, give the '
                "decoder's labels as the batch's, and ask for "
                "Perplexity(from_logits=True, ignore_label=-100)"
            )
        # An encoder's mask says nothing about its decoder's tokens, however many those are.
        names = masks.keys() - {_ATTENTION, _UNUSUAL}
    else:
        names = {_ATTENTION} if _ATTENTION in masks else masks.keys() - {"labels"}
    for name in sorted(names):
        tokens = masks[name].shape
        is_flat = shape[:1] == (math.prod(tokens),) and tokens[1] > 1
        fits = is_flat or (len(shape) > 2 and tokens in (shape[:2], labels))
        if name == _ATTENTION and (fits or task):
            return fits or task == "next_token"
        # A model may drop tokens or join them to frames, and have as many classes as tokens.
        may_fit = fits or len(shape) == 3 or (shape == tokens and labels != tokens[:1])
        if may_fit and not (masks[name].all() or _marks_its_padding(batch)):
            raise ValueError(
                f"{name} may mark padding in the outputs, which have shape {shape}; give the "
                "positions that count as the batch's mask=, or all ones if every position does"
            )
    return task == "next_token"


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

    return Batch(**map_in_order(moved, vars(batch)) | {"cluster": batch.cluster})
