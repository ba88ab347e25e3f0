"""A `compute_metrics` for Hugging Face's `Trainer`."""

from typing import Any

import numpy as np

from metrix._core.plain import prepare
from metrix._core.registry import MetricLike, create
from metrix._engine.convert import as_array
from metrix._util import checks

__all__ = ["ComputeMetrics"]

# What transformers puts in place of the labels that don't count.
_IGNORED = -100


class ComputeMetrics:
    """Pass it to `Trainer` as `compute_metrics`.

    With `batch_eval_metrics=True` in the training arguments, it takes one batch at a time, so that
    an evaluation holds no logits. Integer labels of -100 are left out. Of several outputs it reads
    the first; to pick another, use `preprocess_logits_for_metrics`. `Trainer` gathers each batch
    from all processes, so nothing needs syncing.

    Args:
        metric: anything that `metrix.create` takes. It is reset when an evaluation starts.
        shift: whether each position predicts the next one's label, as in a causal language model.

    Raises:
        TypeError: if `shift` is not True or False.

    >>> from types import SimpleNamespace as EvalPrediction
    >>> compute_metrics = ComputeMetrics("accuracy")
    >>> compute_metrics(EvalPrediction(label_ids=[1, 1, -100], predictions=np.eye(3)))
    {'accuracy': 0.5}
    """

    def __init__(self, metric: MetricLike, *, shift: bool = False) -> None:
        self.metric = create(metric)
        self._shift = checks.flag("shift", shift)
        self._is_under_way = False

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        """Add an `EvalPrediction`, and after an evaluation's last, return the values."""
        if not self._is_under_way:
            self.metric.reset()
        self._is_under_way = False  # An exception from here on ends the evaluation.
        labels, logits = prediction.label_ids, prediction.predictions
        if isinstance(labels, tuple):
            raise ValueError(
                f"the model has {len(labels)} kinds of labels, and a metric reads one; name it in "
                "TrainingArguments(label_names=[...])"
            )
        labels = np.asarray(as_array(labels, "labels"))
        keep = labels != _IGNORED if labels.dtype.kind == "i" else np.ones(labels.shape, bool)
        if self._shift:
            if labels.ndim != 2:
                raise ValueError(f"shift=True needs labels (batch, position); got {labels.shape}")
            # The labels are moved, since slicing the logits would copy them.
            labels, keep = np.roll(labels, -1, axis=1), np.roll(keep, -1, axis=1)
            keep[:, -1] = False
        logits = logits[0] if isinstance(logits, tuple) else logits
        prepare(self.metric, labels, logits, None if keep.all() else keep, None, None)()
        self._is_under_way = not compute_result
        return self.metric.result() if compute_result else {}
