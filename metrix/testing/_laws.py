"""The rules of `update`, which hold for every metric. Each raises if a trial breaks it."""

import jax
import numpy as np
from hypothesis import strategies as st

from metrix._core.base import leaves
from metrix._core.metric import Metric
from metrix.testing._strategies import masks, splits, weights
from metrix.testing._trial import Trial


def batching(trial: Trial) -> None:
    parts = [trial.sample[rows] for rows in trial.data.draw(splits(len(trial.sample)))]
    fault = "the value depends on how the rows are batched or ordered"
    trial.expect(trial.values(*parts), trial.values(trial.sample), fault, *parts)


def windows(trial: Trial) -> None:
    cut = trial.data.draw(st.integers(0, len(trial.sample)))
    parts = first, second = trial.sample[:cut], trial.sample[cut:]
    metric = trial.fed([first])
    fault = "before any reset_local(), the global value is not the window's"
    trial.expect(metric.get_global_name_value(), metric.get_name_value(), fault, first)
    metric.reset_local()
    trial.fed([second], metric)
    fault = "after reset_local(), the window is not that of the later rows alone"
    trial.expect(metric.get_name_value(), trial.values(second), fault, *parts)
    fault = "reset_local() or reading changes the global value"
    trial.expect(metric.get_global_name_value(), trial.values(*parts), fault, *parts)
    metric.reset()
    trial.expect(metric.get_global_name_value(), trial.values(), "reset() keeps some rows")


def masking(trial: Trial) -> None:
    sample, mask = trial.sample, trial.data.draw(masks(len(trial.sample)))
    preds = sample.preds.copy()
    if preds.dtype.kind == "f" and trial.data.draw(st.booleans()):
        preds[~mask] = np.nan
    masked = sample.but(preds=preds, mask=mask)
    fault = "masked rows change the value"
    trial.expect(trial.values(masked), trial.values(sample[mask]), fault, masked)


def weighting(trial: Trial) -> None:
    weight = trial.data.draw(weights(len(trial.sample), whole=True))
    weighted = trial.sample.but(weight=weight)
    repeated = trial.sample[np.repeat(np.arange(len(weight)), weight)]
    fault = "whole weights differ from repeated rows"
    trial.expect(trial.values(weighted), trial.values(repeated), fault, weighted)


def either_precision(trial: Trial) -> None:
    with jax.enable_x64(not jax.enable_x64.value):
        other = trial.values(trial.sample)
    trial.expect(other, trial.values(trial.sample), "the value depends on JAX's x64 mode")


def wide_attributes(trial: Trial) -> None:
    """A metric in plain Python cannot be run for long enough, so its totals' types are read."""
    once, twice = (leaves(trial.fed([trial.sample] * times)) for times in (1, 2))
    for a, b in zip(once, twice, strict=True):
        for name, value in ({} if isinstance(a, Metric) else vars(b)).items():
            if _is_narrow(value) and np.any(value) and np.array_equal(value, 2 * vars(a)[name]):
                trial.fail(
                    f"long runs lose rows, since {name} adds up in {value.dtype}; add Python "
                    "numbers, or 64-bit arrays"
                )


def _is_narrow(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.itemsize < 8
