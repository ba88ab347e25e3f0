"""A small training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, TypeAlias

from metrix._core.base import EvalMetric
from metrix._core.registry import MetricLike, create
from metrix._core.sync import sync
from metrix._data.batch import is_iterable
from metrix._engine.convert import is_array_list
from metrix._engine.gather import ProcessGroup, all_gather, are_connected
from metrix._scoring.mxnet_style import as_lists, expects_lists
from metrix._util import checks
from metrix._util.typing import ArrayLike
from metrix.callbacks._best import BestSoFar, EarlyStopping
from metrix.callbacks._loggers import LogValidationMetricsCallback, log, log_epoch
from metrix.callbacks._progress import ProgressBar
from metrix.callbacks._values import BatchEndParam, Values, epoch_values

Step: TypeAlias = Callable[[Any], Sequence[ArrayLike] | Mapping[str, ArrayLike]]
Batches: TypeAlias = Iterable[Any] | Callable[[], Iterable[Any]]
Callback: TypeAlias = Callable[[BatchEndParam], object]

_EXTRAS = ("mask", "weight", "group", "cluster")


def fit(
    step: Step,
    batches: Batches,
    metric: MetricLike,
    *,
    epochs: int = 1,
    callbacks: Callback | Iterable[Callback] = (),
    eval_step: Step | None = None,
    eval_batches: Batches | None = None,
    process_group: ProcessGroup = None,
) -> list[dict[str, Values]]:
    """Run `step` on every batch, keep `metric` up to date, and log each epoch.

    In a distributed job, every process must call it, and an epoch's values cover the rows of all.

    Args:
        step: trains on one batch and returns `(labels, preds)`. A mask, weights and group ids may
            follow, as in `update`. Two dicts go to `update_dict`. One dict holds the keywords of
            `update`, such as the inputs of a `Collection`.
        batches: an iterable that can be read once in each epoch, or a function that returns one.
        metric: anything that `metrix.create` takes. It is reset before each pass over the data.
        epochs: how many times to go through `batches`.
        callbacks: each is called after every training batch, with `batch`, `labels` and `preds` in
            `param.locals`, beside the entries of a step's dict. If it has a method
            `epoch_end(param, split)`, that is called after each pass, with "train" or "validation".
            An `EarlyStopping` can end the run.
        eval_step: as `step`, without training.
        eval_batches: as `batches`, for validation after each epoch.
        process_group: the processes that call it with different rows, if they are not all. See
            `metrix.sync`.

    Returns:
        A dict for each epoch, with the values by name under "train", and under "validation" if
        there is any.

    Raises:
        TypeError: if a step or a callback can't be called, a step returns something else, or
            several epochs are asked of an iterator.
        ValueError: if a pass over the data gives no batch, or a callback follows a validation
            that there is not.

    >>> batches = [([0, 1], [0, 1]), ([1, 1], [1, 0])]
    >>> fit(lambda batch: batch, batches, "accuracy")
    [{'train': {'accuracy': 0.75}}]
    """
    epochs = checks.whole("epochs", epochs, least=0)
    _check_pass("", step, batches, epochs)
    if eval_step is not None or eval_batches is not None:
        _check_pass("eval_", eval_step, eval_batches, epochs)
    metric, listed = create(metric), _listed(callbacks)
    for each in listed:
        if isinstance(each, BestSoFar) and each._split == "validation" and eval_step is None:
            raise ValueError(
                f"{type(each).__name__} follows the validation, but there is none; give fit "
                'eval_step and eval_batches, or give the callback split="train"'
            )

    history = []
    try:
        for epoch in range(epochs):
            start = perf_counter()
            last = _run_pass(step, batches, metric, epoch, listed)
            history.append({"train": _finish_pass(last, "train", listed, process_group)})
            log("Epoch[%d] Time cost=%.3f", epoch, perf_counter() - start)
            if eval_step is not None and eval_batches is not None:
                last = _run_pass(eval_step, eval_batches, metric, epoch, ())
                history[-1]["validation"] = _finish_pass(last, "validation", listed, process_group)
            if any(isinstance(each, EarlyStopping) and each.should_stop for each in listed):
                log("Epoch[%d] Stopping early", epoch)
                break
    finally:
        for callback in listed:
            if isinstance(callback, ProgressBar):
                callback.close()
    return history


def _check_pass(prefix: str, step: object, batches: object, epochs: int) -> None:
    if not callable(step):
        raise TypeError(f"{prefix}step must be a function of one batch; got {step!r}")
    if not (is_iterable(batches) or callable(batches)):
        raise TypeError(f"{prefix}batches must be an iterable of batches; got {batches!r}")
    if epochs > 1 and isinstance(batches, Iterator):
        raise TypeError(
            f"{prefix}batches can be read only once, but there are {epochs} epochs; "
            "pass a list, or a function that returns a new iterator"
        )


def _listed(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for each in listed:
        if not callable(each) or isinstance(each, type):
            raise TypeError(
                f"a callback is called with a BatchEndParam, as Speedometer(32) is; got {each!r}"
            )
    # `fit` logs the validation lines itself, and this callback would log training values in them.
    return [each for each in listed if not isinstance(each, LogValidationMetricsCallback)]


def _run_pass(
    step: Step, batches: Any, metric: EvalMetric, epoch: int, callbacks: Sequence[Callback]
) -> BatchEndParam:
    """Returns the last batch's parameters, whose `nbatch` is -1 if there was none."""
    metric.reset()
    param, takes_lists = BatchEndParam(epoch, -1, metric), False
    for nbatch, batch in enumerate(batches if is_iterable(batches) else batches()):
        result = step(batch)
        if isinstance(result, Mapping):
            metric.update(**result)
            seen = {"labels": None, "preds": None, **result, "batch": batch}
        else:
            labels, preds, extras = _unpacked(result)
            if nbatch == 0:
                takes_lists = expects_lists(metric, labels, preds, extras.get("mask"))
            update = metric.update_dict if isinstance(preds, Mapping) else metric.update
            pair = as_lists(labels, preds) if takes_lists else [labels, preds]
            update(pair[0], pair[1], **extras)
            seen = {"batch": batch, "labels": labels, "preds": preds}
        param = BatchEndParam(epoch, nbatch, metric, seen, _num_examples(seen["labels"]))
        for callback in callbacks:
            callback(param)
    return param


def _unpacked(result: object) -> tuple[ArrayLike, ArrayLike, dict[str, ArrayLike]]:
    if not (isinstance(result, tuple | list) and 2 <= len(result) <= 2 + len(_EXTRAS)):
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise TypeError(
            f"a step must return (labels, preds); got {type(result).__name__}{size}. For a "
            "Collection, it may return a dict of the inputs"
        )
    labels, preds, *rest = result
    extras = {name: x for name, x in zip(_EXTRAS, rest, strict=False) if x is not None}
    return labels, preds, extras


def _num_examples(labels: ArrayLike) -> int | None:
    """The length of the labels' first axis. `preds` can't tell, since it may be a mean."""
    if hasattr(labels, "shape"):
        return labels.shape[0] if len(labels.shape) else None
    if isinstance(labels, Mapping):
        return _num_examples(next(iter(labels.values()), None))
    if is_array_list(labels):
        return sum(_num_examples(part) or 1 for part in labels)
    return len(labels) if isinstance(labels, list | tuple) else None


def _finish_pass(
    last: BatchEndParam, split: str, callbacks: Sequence[Callback], group: ProcessGroup
) -> Values:
    has_batches = last.nbatch >= 0
    if last.eval_metric is not None and (group is not None or are_connected()):
        # One process's share of the data may be empty.
        has_batches = bytes([True]) in all_gather(bytes([has_batches]), group)
        last = last._replace(eval_metric=sync(last.eval_metric, group))
    if not has_batches:
        argument = "batches" if split == "train" else "eval_batches"
        remedy = "; pass a list, or a function that returns a new iterator" if last.epoch else ""
        raise ValueError(f"{argument} gave no batch in epoch {last.epoch}{remedy}")
    values = epoch_values(last)
    for callback in callbacks:
        if hasattr(callback, "epoch_end"):
            callback.epoch_end(last, split)
    log_epoch(last, split, values)
    return values
