"""A `compute_metrics` for Hugging Face's `Trainer`."""

import traceback
import weakref
from typing import Any

import numpy as np
from accelerate.state import GradientState
from transformers import Trainer

from metrix._core.base import leaves
from metrix._core.plain import prepare
from metrix._core.registry import MetricLike, create
from metrix._engine.convert import as_array, is_array_list
from metrix._metrics.classification.likelihood import Perplexity
from metrix._util import checks
from metrix._util.typing import ArrayLike, HostArray

__all__ = ["ComputeMetrics"]

# What transformers pads with, and puts in place of the labels that don't count.
_PADDING = -100
# `Trainer` writes these over any value of the same name.
_RESERVED = {"loss", "runtime", "samples_per_second", "steps_per_second"}


class ComputeMetrics:
    """Pass it to `Trainer` as `compute_metrics`.

    With `batch_eval_metrics=True` in the training arguments, it takes one batch at a time, so that
    an evaluation holds no logits. Integer labels of -100 are left out, and so is the padding that
    `Trainer` adds to join batches. Of several outputs it reads the first that has a row for each
    label; to pick another, use `preprocess_logits_for_metrics`. `Trainer` gathers each batch from
    all processes, so nothing needs syncing.

    Args:
        metric: anything that `metrix.create` takes. It is reset when an evaluation starts.
        shift: whether each position predicts the next one's label, as in a causal language model.
            It must be given for such a model, and for a `Perplexity` of any but an encoder-decoder.
        padded_labels: whether float labels of -100 are padding. It must be given if a sequence of
            labels comes from the collator with one at either end.

    Raises:
        TypeError: if `shift` or `padded_labels` is not True, False or None.
        ValueError: if a value has a name that `Trainer` uses itself, such as "loss".

    >>> from transformers import EvalPrediction
    >>> compute_metrics = ComputeMetrics("accuracy")
    >>> compute_metrics(EvalPrediction(label_ids=[1, 1, -100], predictions=np.eye(3)))
    {'accuracy': 0.5}
    """

    def __init__(
        self, metric: MetricLike, *, shift: bool | None = None, padded_labels: bool | None = None
    ) -> None:
        self.metric = create(metric)
        if taken := _RESERVED.intersection(self.metric._value_names()):
            raise ValueError(f"Trainer reports its own {min(taken)}; give the metric another name=")
        self._shift = shift if shift is None else checks.flag("shift", shift)
        self._padded_labels = padded_labels
        if padded_labels is not None:
            checks.flag("padded_labels", padded_labels)
        elif all(getattr(m, "ignore_label", 0) == _PADDING for m in leaves(self.metric)):
            self._padded_labels = True
        self._unfinished: object = None

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        """Add an `EvalPrediction`, and after an evaluation's last, return the values."""
        evaluation = _current_evaluation()
        if evaluation != self._unfinished:
            self.metric.reset()
        self._unfinished = None  # An exception from here on ends the evaluation.
        labels, outputs = prediction.label_ids, prediction.predictions
        # With `eval_do_concat_batches=False`, both are lists with an entry for each batch.
        is_listed = isinstance(labels, list) and (
            is_array_list(labels) or any(isinstance(each, tuple) for each in labels)
        )
        for batch in zip(labels, outputs, strict=True) if is_listed else [(labels, outputs)]:
            self._add(*batch)
        self._unfinished = None if compute_result else evaluation
        return self.metric.result() if compute_result else {}

    def _add(self, labels: ArrayLike, outputs: ArrayLike) -> None:
        if isinstance(labels, tuple):
            raise ValueError(
                f"the model has {len(labels)} kinds of labels, and a metric reads one; name it in "
                "TrainingArguments(label_names=[...])"
            )
        labels = np.asarray(as_array(labels, "labels"))
        preds = _output_for(labels, outputs)
        keep = ~self._padding(labels, preds)
        model = _model_under_evaluation()
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            if self._shift:
                raise ValueError(
                    "an encoder-decoder's logits already line up with its labels; leave out shift="
                )
        elif self._shift is None and labels.ndim == 2 and self._may_predict_next(model):
            raise ValueError(
                "a causal language model's logits predict the next position's label, and other "
                "models' their own; give ComputeMetrics shift=True for the former, or shift=False"
            )
        if self._shift:
            if labels.ndim != 2:
                raise ValueError(f"shift=True needs labels (batch, position); got {labels.shape}")
            # The labels are moved, since slicing the logits would copy them.
            labels, keep = np.roll(labels, -1, axis=1), np.roll(keep, -1, axis=1)
            keep[:, -1] = False
        # A position's labels may be one row, as when they are one-hot, which a mask cannot split.
        while keep.ndim > 2 and (keep == keep[..., :1]).all():
            keep = keep[..., 0]
        prepare(self.metric, labels, preds, None if keep.all() else keep, None, None)()

    def _padding(self, labels: HostArray, preds: ArrayLike) -> HostArray:
        """Which labels are padding. Only among signed integers is -100 never a real one."""
        found: HostArray = labels == np.array(_PADDING).astype(labels.dtype)
        is_float = labels.dtype.kind not in "biu"
        if labels.dtype.kind == "i" or (is_float and self._padded_labels) or not found.any():
            return found
        if labels.ndim < 2 or labels.shape[1] < 2:
            return np.zeros_like(found)
        # `Trainer` fills the second axis, in the labels and the predictions alike.
        positions = labels.shape[:2]
        marked = found.reshape(*positions, -1).all(-1)
        filled = np.zeros_like(marked)
        if np.shape(preds)[:2] == positions:
            is_padding = np.asarray(as_array(preds, "preds")) == _PADDING
            filled = marked & is_padding.reshape(*positions, -1).all(-1)
        rest, last = marked & ~filled, (~filled).sum(1) - 1
        is_at_an_end = rest[:, 0].any() or rest[np.arange(len(rest)), last].any()
        if is_float and is_at_an_end and self._padded_labels is None:
            raise ValueError(
                "float labels begin or end with -100, which may be padding or a real value; give "
                "ComputeMetrics padded_labels=True to leave them out, or False to count them"
            )
        return np.broadcast_to(np.expand_dims(filled, tuple(range(2, labels.ndim))), labels.shape)

    def _may_predict_next(self, model: Any) -> bool:
        generates = hasattr(model, "can_generate") and model.can_generate()
        return generates or any(isinstance(m, Perplexity) for m in leaves(self.metric))


def _output_for(labels: HostArray, outputs: ArrayLike) -> ArrayLike:
    """The first output with a row for each label. A mixture of experts puts a loss before it."""
    if not (isinstance(outputs, tuple) or is_array_list(outputs)):
        return outputs
    least_axes = sum(size > 1 for size in labels.shape[1:]) + 1
    for output in outputs:
        shape = getattr(output, "shape", ())
        if shape[:1] == labels.shape[:1] and len(shape) >= least_axes:
            return output
    raise ValueError(
        f"none of the model's {len(outputs)} outputs fits labels of shape {labels.shape}; return "
        "the right one from Trainer's preprocess_logits_for_metrics"
    )


def _current_evaluation() -> object:
    """Equal for the batches of one pass over a loader, since `Trainer` never says that one begins.

    Accelerate lists a loader at the start of each pass, and takes it off only at the end of one.
    """
    state = GradientState()
    loader = state.active_dataloader
    return (
        () if loader is None else (weakref.ref(loader), state.dataloader_references.count(loader))
    )


def _model_under_evaluation() -> Any:
    """That of the `Trainer` among the callers, which passes `compute_metrics` only arrays."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((each.model for each in callers if isinstance(each, Trainer)), None)
