"""A metric for Keras 3's `model.compile`, on the JAX backend."""

import math
from typing import Any

import jax
import keras
import numpy as np

from metrix._core import results
from metrix._core.registry import MetricLike, create
from metrix._engine.functional import PureState
from metrix._util.typing import AnyArray, ArrayLike
from metrix.inputs._causes import InvalidInputError

__all__ = ["KerasMetric"]


class _Mask(keras.losses.Loss):  # type: ignore[misc]
    """Keras has no public way to read an output's mask, but it multiplies a loss of 1 by it."""

    def call(self, y_true: ArrayLike, y_pred: ArrayLike) -> float:
        return 1.0


class KerasMetric(keras.metrics.Metric):  # type: ignore[misc]
    """Any metric that has a state, as a Keras one whose values appear in the logs.

    The state lies in Keras variables and is updated inside Keras's compiled step. Keras asks for
    the values after every step, which sends the state to the host. After bad input, a step's
    values read NaN, and the end of the epoch raises `InvalidInputError`.

    Args:
        metric: anything that `metrix.create` takes. It is only a recipe, and never updated itself.
        prefix: put before each value's name, to tell apart the metrics of several outputs.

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
        self._leaves = [self.add_variable(x.shape, "zeros", x.dtype.name) for x in leaves]
        self.reset_state()

    def reset_state(self) -> None:
        """Forget all rows."""
        self._store(self._metric.init())

    def update_state(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike = None
    ) -> None:
        """Add a batch, less the masked positions if Keras has attached a mask to `y_pred`."""
        mask = _Mask(reduction=None)(y_true, y_pred)
        extras = {"mask": mask if mask.ndim else None, "weight": sample_weight}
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
        members = self._metric._leaf_metrics()
        entries = {name: m._entry_names(name) for m in members for name in m._value_names()}
        flat = results.flat(self._metric.compute(state).items(), entries.get)
        return {self._prefix + name: value for name, value in flat.items()}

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


keras.saving.register_keras_serializable("metrix")(KerasMetric)
