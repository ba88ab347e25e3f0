"""A callback that logs metrics in Lightning."""

from collections.abc import Mapping

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from metrix._core.base import EvalMetric
from metrix._core.sync import sync

__all__ = ["LogMetrics"]


class LogMetrics(Callback):  # type: ignore[misc]
    """Resets, syncs, logs and checkpoints the metrics that a `LightningModule`'s steps update.

    Return it from the module's `configure_callbacks`. It logs "window/name" every
    `log_every_n_steps` of training, and "train/name", "val/name" and "test/name" at the end of each
    epoch, always over the rows of all processes. A checkpoint holds the training epoch so far.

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
        self._steps = self._global_step = 0

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._global_step = trainer.global_step
        if batch_idx == 0:  # An epoch that resumes from a checkpoint starts at a later batch.
            self._reset("train")

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if trainer.global_step == self._global_step or "train" not in self._metrics:
            return
        # Lightning's loggers count the batches on which any optimizer stepped.
        self._steps += 1
        if trainer.log_every_n_steps and self._steps % trainer.log_every_n_steps == 0:
            values = sync(self._metrics["train"]).result(local=True, prefix="window/")
            module.log_dict(values, prog_bar=self._prog_bar)
            self._metrics["train"].reset_local()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._log_epoch("train", module)

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._reset("val")

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._log_epoch("val", module)

    def on_test_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._reset("test")

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._log_epoch("test", module)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Lightning asks every process but stores only the first's, so it holds the rows of all."""
        if "train" not in self._metrics:
            return {}
        # Checkpoints are loaded with `weights_only`, which refuses NumPy's arrays.
        arrays = sync(self._metrics["train"]).state_dict() | {"steps": self._steps}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Every process gets the rows of all, which `sync` then counts once."""
        if "train" in self._metrics:
            arrays = {name: tensor.numpy(force=True) for name, tensor in state_dict.items()}
            self._steps = int(arrays.pop("steps"))
            self._metrics["train"].load_state_dict(arrays)

    def _reset(self, stage: str) -> None:
        if stage in self._metrics:
            self._metrics[stage].reset()

    def _log_epoch(self, stage: str, module: LightningModule) -> None:
        if stage in self._metrics:
            values = sync(self._metrics[stage]).result(prefix=f"{stage}/")
            # The values are the same everywhere, but Lightning warns unless it reduces them too.
            module.log_dict(values, prog_bar=self._prog_bar, sync_dist=True)
