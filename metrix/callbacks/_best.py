"""Callbacks that follow one value from epoch to epoch."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import numpy as np

from metrix._core.base import EvalMetric, leaves
from metrix._scoring.feeding import names_of
from metrix._scoring.mxnet_style import inherited_value
from metrix._util import checks
from metrix.callbacks._values import BatchEndParam, one_value

Split: TypeAlias = Literal["train", "validation"]


class BestSoFar:
    """Keeps the best of one value over the epochs, and calls a function at each new best.

    Give it to `fit`, or in your own loop call `update` after each validation. `value` is the best
    so far and `epoch` its number, counted in updates from 0. Until there is one, they are NaN and
    None. NaN is never a best.

    Args:
        monitor: the value's name in the metric's `result()`. It may be left out if there is one.
        on_best: called without arguments at each new best, in every process, to save the model.
        min_delta: a value must beat the best by more than this.
        higher_is_better: by default, the metric's own direction.
        split: the pass that it follows under `fit`.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if `min_delta` is negative, or `split` is neither of the two.

    >>> import metrix
    >>> best = BestSoFar(on_best=lambda: print("saving"))
    >>> for guess in (3.0, 1.0, 2.0):
    ...     metric = metrix.MAE()
    ...     metric.update([0.0], [guess])
    ...     is_best = best.update(metric)
    saving
    saving
    >>> best.value, best.epoch
    (1.0, 1)
    """

    value: float = math.nan
    epoch: int | None = None

    def __init__(
        self,
        monitor: str | None = None,
        *,
        on_best: Callable[[], object] | None = None,
        min_delta: float = 0.0,
        higher_is_better: bool | None = None,
        split: Split = "validation",
    ) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a value; got {monitor!r}")
        if not (on_best is None or callable(on_best)):
            raise TypeError(f"on_best must be a function without arguments; got {on_best!r}")
        self._monitor, self._on_best = monitor, on_best
        self._min_delta = checks.number("min_delta", min_delta, least=0)
        self._direction = checks.choice("higher_is_better", higher_is_better, (True, False, None))
        self._split = checks.choice("split", split, ("train", "validation"))
        self._epochs = 0

    def update(self, metric: EvalMetric) -> bool:
        """Take an epoch's value. In a distributed job, pass `metrix.sync(metric)`.

        Args:
            metric: a metric whose global value is the epoch's.

        Returns:
            Whether it is a new best.

        Raises:
            ValueError: if the metric has no such value, or the value has no known direction.
        """
        value, sign = self._read(metric)
        is_first = self.epoch is None and not math.isnan(value)
        is_best = is_first or sign * (value - self.value) > self._min_delta
        if is_best:
            self.value, self.epoch = value, self._epochs
        self._epochs += 1
        if is_best and self._on_best is not None:
            self._on_best()
        return is_best

    def __call__(self, param: BatchEndParam) -> None:
        # A wrong name should stop a run after one batch, and not after an epoch.
        if param.nbatch == self._epochs == 0 and param.eval_metric is not None:
            self._read(param.eval_metric)

    def epoch_end(self, param: BatchEndParam, split: str = "train") -> None:
        """`fit` calls this with the rows of all processes, so that all decide alike."""
        if split == self._split and param.eval_metric is not None:
            self.update(param.eval_metric)

    def state_dict(self) -> dict[str, float]:
        """What it has seen, as plain numbers to keep in a checkpoint."""
        epoch = -1 if self.epoch is None else self.epoch
        return {"value": self.value, "epoch": epoch, "epochs": self._epochs}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """Go on from what `state_dict` gave."""
        value, epoch, epochs = (state_dict[key] for key in ("value", "epoch", "epochs"))
        self.value, self._epochs = float(value), int(epochs)
        self.epoch = None if epoch < 0 else int(epoch)

    def _read(self, metric: EvalMetric) -> tuple[float, int]:
        """The value, and 1 if higher is better or else -1."""
        leaves(metric)
        name, value = one_value(metric, "monitor", self._monitor)
        direction = direction_of(metric, name) if self._direction is None else self._direction
        if direction is None:
            raise ValueError(
                f"it is not known whether a higher {name} is better; give "
                f"{type(self).__name__} higher_is_better=True or False"
            )
        return value, 1 if direction else -1


class EarlyStopping(BestSoFar):
    """A `BestSoFar` that ends `fit` when its value has stopped improving.

    In your own loop, call `update` after each validation, and break once `should_stop` is true.

    Args:
        monitor: the value's name in the metric's `result()`. It may be left out if there is one.
        patience: it stops after this many epochs in a row without a new best.
        on_best: called without arguments at each new best, in every process, to save the model.
        min_delta: a value must beat the best by more than this.
        higher_is_better: by default, the metric's own direction.
        split: the pass that it follows under `fit`.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if `patience` is below 1, or as for `BestSoFar`.

    >>> from metrix.callbacks import fit
    >>> stopping = EarlyStopping(patience=2, split="train")
    >>> len(fit(tuple, [([0, 1], [0, 0])], "accuracy", epochs=100, callbacks=stopping))
    3
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 3,
        on_best: Callable[[], object] | None = None,
        min_delta: float = 0.0,
        higher_is_better: bool | None = None,
        split: Split = "validation",
    ) -> None:
        super().__init__(
            monitor,
            on_best=on_best,
            min_delta=min_delta,
            higher_is_better=higher_is_better,
            split=split,
        )
        self._patience = checks.whole("patience", patience, least=1)

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` epochs brought no new best."""
        return self._epochs - (0 if self.epoch is None else self.epoch + 1) >= self._patience


def direction_of(metric: EvalMetric, name: str) -> bool | None:
    """Whether higher is better, by the member that reports this value or the array it is in."""
    members = leaves(metric, opens_subclasses=False)
    owners = {own: each for each in members for own in names_of(each)}
    while name and name not in owners:
        name = name.rpartition("/")[0]
    if (owner := owners.get(name)) is None:
        return None
    # A subclass that reports another value than its base may have turned the direction round.
    inherited = inherited_value(owner)
    if inherited is not None and not np.allclose(
        inherited, np.mean(owner.get()[1]), equal_nan=True
    ):
        return None
    return owner.higher_is_better
