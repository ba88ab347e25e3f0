"""A callback that logs metrics in Lightning."""

import contextlib
import copy
import datetime
import logging
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from metrix._core.base import EvalMetric, leaves
from metrix._core.checkpoints.contents import CheckpointError
from metrix._core.shortcuts import merge
from metrix._core.sync import sync, sync_by
from metrix.integrations._samplers import is_repeat, with_repeat_apart

__all__ = ["LogMetrics"]

# How long a process that an exception has stopped waits for the others to stop too.
_GRACE = datetime.timedelta(seconds=5)


class LogMetrics(Callback):  # type: ignore[misc]
    """Resets, syncs, logs and checkpoints the metrics that a `LightningModule`'s steps update.

    Return it from the module's `configure_callbacks`. It logs "window/name" every
    `log_every_n_steps` of training, and "train/name", "val/name" and "test/name" at the end of each
    epoch, always over the rows of all processes. Validation and tests count each row once, and keep
    several loaders apart. A checkpoint holds the training epoch so far.

    - With several loaders, the names are like "val/name/dataloader_idx_0", and a `PerGroup` is
      logged over all of them too.
    - `DistributedSampler` repeats a few rows to even out the processes. In validation and tests,
      each process then gets its last row as a batch of its own, and what the step adds for a repeat
      is taken back. Training values include the repeats. Ranks that share their rows under
      `ModelParallelStrategy` count once.
    - If the training metric has changed since a checkpoint, resuming in mid-epoch raises
      `CheckpointError`. Testing, and resuming at an epoch's end, still work.
    - A checkpoint that is written after an exception has the rows of the processes that stop within
      five seconds. If some don't, a logged warning says so.

    Args:
        train: the metric that `training_step` updates.
        val: the one that `validation_step` updates.
        test: the one that `test_step` updates.
        prog_bar: whether the progress bar shows the values too.

    Raises:
        TypeError: if one of them is not a metric.
        ValueError: if `train` and `val` share a metric.

    >>> import metrix
    >>> class Model(LightningModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.accuracy = metrix.Accuracy()
    ...     def configure_callbacks(self):
    ...         return LogMetrics(val=self.accuracy)
    ...     def validation_step(self, batch):
    ...         self.accuracy.update(*batch)
    >>> isinstance(Model().configure_callbacks(), Callback)
    True
    """

    def __init__(
        self,
        *,
        train: EvalMetric | None = None,
        val: EvalMetric | None = None,
        test: EvalMetric | None = None,
        prog_bar: bool = False,
    ) -> None:
        given = {"train": train, "val": val, "test": test}
        self._metrics = {stage: metric for stage, metric in given.items() if metric is not None}
        for stage, metric in self._metrics.items():
            if not isinstance(metric, EvalMetric):
                raise TypeError(f"{stage} must be the metric that the step updates; got {metric!r}")
        if train is not None and val is not None and set(train._walk()) & set(val._walk()):
            raise ValueError(
                "Lightning validates inside a training epoch, so train and val cannot share a "
                "metric; give one of them metric.clone()"
            )
        self._prog_bar = prog_bar
        self._trainer: Trainer | None = None
        self._load_error: CheckpointError | None = None
        self._evaluation: _Evaluation | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._trainer, self._load_error = trainer, None
        process = trainer.strategy.process_dataloader

        def process_dataloader(loader: object) -> object:
            is_scored = ("test" if trainer.testing else "val") in self._metrics
            is_evaluation = trainer.evaluating or trainer.sanity_checking
            return process(with_repeat_apart(loader) if is_evaluation and is_scored else loader)

        # No hook of a callback comes between Lightning's adding a sampler and counting the batches.
        if trainer.world_size > 1:
            trainer.strategy.process_dataloader = process_dataloader

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        error, self._load_error = self._load_error, None
        if batch_idx == 0 and "train" in self._metrics:
            self._metrics["train"].reset()
        elif error:  # An epoch that resumes from a checkpoint starts at a later batch.
            raise CheckpointError(f"{error}, or resume from the end of an epoch") from None

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        # Lightning drops what is logged on other steps, and has no public count of them.
        loop, period = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps
        is_due = period and (loop._batches_that_stepped + 1) % period == 0
        is_accumulating = module.automatic_optimization and loop._should_accumulate()
        if is_due and not is_accumulating and "train" in self._metrics:
            values = _total(self._metrics["train"], trainer).result(local=True, prefix="window/")
            module.log_dict(values, prog_bar=self._prog_bar)
            self._metrics["train"].reset_local()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if "train" in self._metrics and not self._load_error:
            self._log(module, _total(self._metrics["train"], trainer).result(prefix="train/"))

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        stage = "test" if trainer.testing else "val"
        metric = self._metrics.get(stage)
        self._evaluation = None if metric is None else _Evaluation(metric, stage, trainer)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation:
            self._evaluation.start_batch(dataloader_idx, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation:
            self._log(module, evaluation.values())

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Lightning asks every process but stores only the first's, so it holds the rows of all."""
        if "train" not in self._metrics:
            return {}
        arrays = _total(self._metrics["train"], self._trainer).state_dict()
        # Checkpoints are loaded with `weights_only`, which refuses NumPy's arrays.
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Every process gets the rows of all, which `sync` then counts once."""
        # Files of release 0.2 also hold a count of steps, which Lightning keeps itself.
        arrays = {name: x.numpy(force=True) for name, x in state_dict.items() if name != "steps"}
        try:
            if "train" in self._metrics:
                self._metrics["train"].load_state_dict(arrays)
        except CheckpointError as error:  # It matters only if training goes on in mid-epoch.
            self._load_error = error

    def _log(self, module: LightningModule, values: Mapping[str, float]) -> None:
        # The values are the same everywhere, but Lightning warns unless it reduces them too.
        module.log_dict(values, prog_bar=self._prog_bar, sync_dist=True, add_dataloader_idx=False)


class _Evaluation:
    """One pass over validation or test loaders, all of whose steps update one metric."""

    def __init__(self, metric: EvalMetric, stage: str, trainer: Trainer) -> None:
        metric.reset()
        self._metric, self._stage, self._trainer = metric, stage, trainer
        # After a `fit`, `trainer.val_dataloaders` gives its loaders in place of `validate`'s.
        loop = trainer._active_loop
        loaders = loop._combined_loader.flattened
        # For each `dataloader_idx`, the loaders that make up its batches.
        self._sources = [[each] for each in loaders] if loop._is_sequential else [loaders]
        self._index = 0
        self._finished: dict[int, EvalMetric] = {}
        self._before_repeat: list[tuple[EvalMetric, Any]] = []

    def start_batch(self, index: int, batch_index: int) -> None:
        self._take_back_repeat()
        if index != self._index:
            self._finished[self._index], self._index = copy.deepcopy(self._metric), index
            self._metric.reset()
        is_distributed = self._trainer.world_size > 1
        if is_distributed and all(is_repeat(each, batch_index) for each in self._sources[index]):
            self._before_repeat = [(each, each._held()) for each in leaves(self._metric)]

    def _take_back_repeat(self) -> None:
        """The step still runs on a repeat, since the other ranks may wait for it there."""
        for member, held in self._before_repeat:
            member._restore_held(held)
        self._before_repeat = []

    def values(self) -> dict[str, float]:
        self._take_back_repeat()
        prefix, trainer = f"{self._stage}/", self._trainer
        if len(self._sources) == 1:
            return _total(self._metric, trainer).result(prefix=prefix)
        seen = self._finished | {self._index: self._metric}
        own = [seen[i] if i in seen else self._metric.clone() for i in range(len(self._sources))]
        values = {
            f"{name}/dataloader_idx_{index}": value
            for index, metric in enumerate(own)
            for name, value in _total(metric, trainer).result(prefix=prefix).items()
        }
        # A metric's own groups may be the loaders, and then its values are of all together.
        if any(getattr(each, "_num_groups", None) for each in leaves(self._metric)):
            values |= _total(merge(own), trainer).result(prefix=prefix)
        return values


def _total(metric: EvalMetric, trainer: "Trainer | None") -> EvalMetric:
    """The metric over this trainer's processes. A process group may be left from an earlier one."""
    if trainer is None:
        return sync(metric)
    if trainer.world_size == 1:
        return sync_by(metric, lambda message: [message])
    # Under tensor parallelism, the ranks along the mesh's other axis hold the same rows.
    mesh = getattr(trainer.strategy, "device_mesh", None)
    group = mesh.get_group("data_parallel") if mesh is not None else None
    if trainer.interrupted and torch.distributed.is_initialized():
        return sync_by(metric, lambda message: _gather_from_stopped(message, group))
    return sync(metric, group)


def _gather_from_stopped(message: bytes, group: Any) -> list[bytes]:
    """The messages of the processes that an exception has stopped, since no other would answer."""
    group, messages = group or torch.distributed.group.WORLD, [message]
    with contextlib.suppress(RuntimeError):  # The store may have ended with another process.
        store = group.get_group_store()
        turn = store.add(f"metrix/turns/{group.rank()}", 1)
        keys = [f"metrix/{turn}/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], message)
        with contextlib.suppress(RuntimeError):
            store.wait(keys, _GRACE)
        messages = [store.get(key) for key in keys if store.check([key])]
    if len(messages) < group.size():
        logging.getLogger("metrix").warning(
            "only %d of %d processes stopped, so the checkpoint lacks the others' training rows",
            len(messages),
            group.size(),
        )
    return messages
