"""The rules of `accumulate` and `merge`, for metrics that have a state to carry through `jit`."""

import functools

import jax
import numpy as np
from hypothesis import strategies as st

from metrix._engine.functional import PureState
from metrix._engine.padding import pad_batch
from metrix.testing._strategies import splits
from metrix.testing._trial import Sample, Trial

# `long_runs` adds 2**_SMALL_STEPS single rows to a state that already holds very many.
_SMALL_STEPS = 6


def merging(trial: Trial) -> None:
    metric, whole = trial.metric, trial.values(trial.sample)
    parts = [trial.sample[rows] for rows in trial.data.draw(splits(len(trial.sample)))]
    states = [_state(trial, part) for part in parts]
    empty = jax.device_get(metric.init())
    mergers = {
        "in order": functools.reduce(metric.merge, states),
        "from the right": functools.reduce(lambda a, b: metric.merge(b, a), states[::-1]),
        "in reverse, onto init()": functools.reduce(metric.merge, states[::-1], empty),
    }
    for how, state in mergers.items():
        trial.expect(metric.compute(state), whole, f"merging states {how} is not updating", *parts)
    fed = trial.fed(parts[1:])
    fed.merge_state(states[0])
    trial.expect(fed.get_global_name_value(), whole, "merge_state is not updating", *parts)


def stable_state(trial: Trial) -> None:
    sample, empty = _padded(trial.sample), trial.metric.init()

    def step(state: PureState, _: None) -> tuple[PureState, None]:
        return trial.metric.accumulate(state, sample.labels, sample.preds, **sample.keywords), None

    try:
        jax.eval_shape(lambda state: jax.lax.scan(step, state, length=2), empty)
    except TypeError as error:
        trial.fail(f"its state changes shape or type under scan ({error})")


def long_runs(trial: Trial) -> None:
    metric, rows = trial.metric, st.integers(0, len(trial.sample) - 1)
    parts = [trial.sample[[trial.data.draw(rows)]] for _ in range(2)]
    many, one = _doubled(trial, _state(trial, parts[0]), 25), _state(trial, parts[1])
    by_steps = functools.reduce(metric.merge, [one] * 2**_SMALL_STEPS, many)
    at_once = metric.merge(many, _doubled(trial, one, _SMALL_STEPS))
    more = _doubled(trial, many, 20)
    before, found, wanted, later = map(metric.compute, (many, by_steps, at_once, more))
    for name, value in wanted.items():
        slack = 0.1 * abs(value - before[name]) + 1e-3 * trial.tolerance * abs(value) + 1e-12
        if np.any(abs(found[name] - value) > slack):
            trial.fail(
                "long runs lose rows, as with a float32 counter: after 2**25 of the first batch, "
                f"{2**_SMALL_STEPS} of the second read {found[name]} one by one, {value} at once",
                *parts,
            )
        # A value may follow the row count as a mean, a sum or a root does, but never collapse.
        if np.any((np.sign(later[name]) != np.sign(before[name])) & (abs(before[name]) > 1e-6)):
            trial.fail(
                f"long runs overflow: 2**25 of a batch read {before[name]}, 2**45 {later[name]}",
                parts[0],
            )


def _doubled(trial: Trial, state: PureState, times: int) -> PureState:
    for _ in range(times):
        state = trial.metric.merge(state, state)
    return state


def _state(trial: Trial, sample: Sample) -> PureState:
    sample, metric = _padded(sample), trial.metric
    state = metric.accumulate(metric.init(), sample.labels, sample.preds, **sample.keywords)
    on_host: PureState = jax.device_get(state)  # Merging on the host compiles nothing.
    return on_host


def _padded(sample: Sample) -> Sample:
    """The sample padded to a multiple of 16 rows, so that few programs are compiled."""
    rows, mask = pad_batch(np.arange(len(sample)), 16)
    return sample[rows].but(mask=mask)
