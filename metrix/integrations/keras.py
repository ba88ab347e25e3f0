"""A metric for Keras 3's `model.compile`, on the JAX backend."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.trainers.compile_utils import CompileMetrics

from metrix._core.registry import MetricLike, create
from metrix._engine.functional import PureState
from metrix._util.typing import AnyArray, ArrayLike
from metrix.callbacks._best import direction_of
from metrix.inputs._causes import InvalidInputError

__all__ = ["KerasMetric"]


class KerasMetric(keras.metrics.Metric):  # type: ignore[misc]
    """Any metric that has a state, as a Keras one whose values appear in the logs.

    In `compile`, each value is named, ordered and monitored as a metric of Keras's own would be.
    The state lies in Keras variables and is updated inside Keras's compiled step. Keras asks for
    the values after every step, which sends the state to the host. After bad input, a step's
    values read NaN, and the end of the epoch raises `InvalidInputError`.

    With several outputs, a name begins with its output's. A metric that is under both `metrics=`
    and `weighted_metrics=` is logged as "mae" and "weighted_mae", and any other name that is taken
    gets a number. Positions that a layer masks are left out, in training too, where Keras on JAX
    drops the mask. The model's other metrics then get it as well.

    Keras has no hook for a metric of several values or for that mask, so importing this module
    wraps `CompileMetrics.build` and `Model.train_step`. Models without a `KerasMetric` run as
    before.

    Args:
        metric: anything that `metrix.create` takes. It is only a recipe, and never updated itself.
        prefix: put before each value's name, in place of the output's name if there are several.

    Raises:
        RuntimeError: if Keras runs on another backend.
        TypeError: if the metric has no state of a fixed shape.

    >>> metric = KerasMetric(["mae", "mse"])
    >>> metric.update_state(np.array([1.0, 2.0]), np.array([2.0, 5.0]))
    >>> metric.result()
    {'mae': 2.0, 'mse': 5.0}
    """

    def __init__(self, metric: MetricLike, *, prefix: str = "") -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise RuntimeError(
                f"KerasMetric needs Keras's JAX backend, not {backend}; set KERAS_BACKEND=jax "
                "before keras is imported"
            )
        super().__init__(name=f"{prefix}metrix")
        self._metric, self._prefix = create(metric), prefix
        with jax.ensure_compile_time_eval():
            empty = self._metric.init()
            self._names = tuple(self._values(empty))
        leaves, self._structure = jax.tree.flatten(empty)
        self._leaves = [
            self.add_variable(x.shape, lambda *_, x=x, **__: np.array(x), x.dtype.name)
            for x in leaves
        ]

    def reset_state(self) -> None:
        """Forget all rows."""
        self._store(self._metric.init())

    def update_state(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike = None
    ) -> None:
        """Add a batch, less the masked positions if Keras has attached a mask to `y_pred`."""
        extras = {"mask": get_keras_mask(y_pred), "weight": sample_weight}
        self._store(self._metric.accumulate(self._load(), y_true, y_pred, **extras))

    def result(self) -> dict[str, AnyArray]:
        """The values by name."""
        state = self._load()
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
            return self._values(state)
        shape = jax.ShapeDtypeStruct((len(self._names),), np.float32)
        return dict(zip(self._names, jax.pure_callback(self._in_step, shape, state), strict=True))

    def get_config(self) -> dict[str, Any]:
        """What `model.save` stores."""
        return {"metric": self._metric.get_config(), "prefix": self._prefix}

    def _values(self, state: PureState) -> dict[str, float]:
        return self._metric._flat(self._metric.compute(state).items(), self._prefix)

    def _in_step(self, state: PureState) -> AnyArray:
        try:
            values = self._values(state)
        except InvalidInputError:  # A step that fails takes the model's donated weights with it.
            values = {}
        return np.array([values.get(name, math.nan) for name in self._names], np.float32)

    def _load(self) -> PureState:
        leaves = [variable.value for variable in self._leaves]
        state: PureState = jax.tree.unflatten(self._structure, leaves)
        return state

    def _store(self, state: PureState) -> None:
        for variable, leaf in zip(self._leaves, jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


class _Shared:
    """A `KerasMetric` in one place of a model, which is read once for all of its values."""

    def __init__(self, metric: KerasMetric) -> None:
        self.metric = metric
        self._state: list[AnyArray] = []
        self._values: dict[str, AnyArray] = {}

    def read(self, name: str) -> AnyArray:
        state = [variable.value for variable in self.metric.variables]
        if not (self._state and all(map(operator.is_, state, self._state))):
            self._values, self._state = self.metric.result(), state
        return self._values[name]


class _Value(keras.metrics.Metric):  # type: ignore[misc]
    """One value of a `KerasMetric`, logged under `key`. The first one updates the state of all."""

    def __init__(self, shared: _Shared, value: str, key: str, *, name: str) -> None:
        super().__init__(name=name)
        metric = shared.metric
        self._shared, self._value, self._key = shared, value, key
        self._owned = [metric] if value == metric._names[0] else []
        is_higher = direction_of(metric._metric, value.removeprefix(metric._prefix))
        if is_higher is not None:
            self._direction = "up" if is_higher else "down"  # Keras's callbacks look for this.

    def reset_state(self) -> None:
        for metric in self._owned:
            metric.reset_state()

    def update_state(self, *batch: ArrayLike, **options: ArrayLike) -> None:
        for metric in self._owned:
            metric.update_state(*batch, **options)

    def result(self) -> dict[str, AnyArray]:
        return {self._key: self._shared.read(self._value)}


def _with_values_apart(build: Callable[..., None]) -> Callable[..., None]:
    """Make Keras replace each `KerasMetric` in a model that it builds by one metric for each value.

    Keras orders, names and monitors values by the metric that gives them, one value for each. It
    has no hook through which a metric could stand for several, or learn where it was put.
    """

    @functools.wraps(build)
    def wrapper(compiled: CompileMetrics, *args: object, **kwargs: object) -> None:
        build(compiled, *args, **kwargs)
        if not any(isinstance(metric, KerasMetric) for metric in compiled.metrics):
            return
        weighted = list(filter(None, compiled._flat_weighted_metrics))
        given = {
            each: list(each.metrics) for each in filter(None, compiled._flat_metrics + weighted)
        }
        # Keras names the other metrics as it reads them, but some can't be read before an update.
        for place, metrics in given.items():
            names = (metric.name for metric in metrics if not isinstance(metric, KerasMetric))
            place.metrics = [SimpleNamespace(name=name, result=float) for name in names]
        taken = {"loss", *(f"{place.output_name}_loss" for place in given), *compiled.result()}
        used: set[KerasMetric] = set()
        for place, metrics in given.items():
            place.metrics = []
            for metric in metrics:
                if not isinstance(metric, KerasMetric):
                    place.metrics.append(metric)
                    continue
                # Each place has rows of its own, so a metric that is in several is copied.
                own = (
                    KerasMetric(metric._metric, prefix=metric._prefix) if metric in used else metric
                )
                used.add(metric)
                place.metrics += _split(own, place.output_name, place in weighted, taken)

    return wrapper


def _split(
    metric: KerasMetric, output: str | None, is_weighted: bool, taken: set[str]
) -> list[_Value]:
    """Its values, under the names that Keras would give them. Those are added to `taken`."""
    shared, values = _Shared(metric), []
    prefix = metric._prefix or (f"{output}_" if output else "")
    for value in metric._names:
        bare = value.removeprefix(metric._prefix)
        key = prefix + (f"weighted_{bare}" if is_weighted and prefix + bare in taken else bare)
        numbered = (f"{key}_{number}" for number in itertools.count(1))
        key = next(each for each in itertools.chain([key], numbered) if each not in taken)
        taken.add(key)
        # With several outputs, `evaluate` lists the losses first only if no metric has its key.
        values.append(_Value(shared, value, key, name=metric.name if output else key))
    return values


def _with_masks(train_step: Callable[..., Any]) -> Callable[..., Any]:
    """Make the outputs' masks reach the metrics in training, as they do in evaluation.

    Keras attaches a mask to its array, and `jax.grad` returns new arrays.
    """

    @functools.wraps(train_step)
    def wrapper(model: keras.Model, *batch: object, **options: object) -> Any:
        listed = (each for metric in model.metrics for each in getattr(metric, "metrics", ()))
        if not any(isinstance(each, _Value) for each in listed):
            return train_step(model, *batch, **options)
        compute_loss, compute_metrics = model.compute_loss_and_updates, model.compute_metrics

        def with_masks(*args: object, **kwargs: object) -> Any:
            loss, (unscaled, y_pred, *state) = compute_loss(*args, **kwargs)
            masks = list(map(get_keras_mask, jax.tree.leaves(y_pred)))
            return loss, (unscaled, (y_pred, masks), *state)

        def from_masks(x: Any, y: Any, outputs: Any, *args: object, **kwargs: object) -> Any:
            y_pred, masks = outputs
            for output, mask in zip(jax.tree.leaves(y_pred), masks, strict=True):
                set_keras_mask(output, mask)
            return compute_metrics(x, y, y_pred, *args, **kwargs)

        vars(model).update(compute_loss_and_updates=with_masks, compute_metrics=from_masks)
        try:
            return train_step(model, *batch, **options)
        finally:
            del vars(model)["compute_loss_and_updates"], vars(model)["compute_metrics"]

    return wrapper


CompileMetrics.build = _with_values_apart(CompileMetrics.build)
if keras.backend.backend() == "jax":
    keras.Model.train_step = _with_masks(keras.Model.train_step)
keras.saving.register_keras_serializable("metrix")(KerasMetric)
