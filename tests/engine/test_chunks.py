"""Batches of so many rows that a CPU takes them in chunks."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import metrix
from metrix._engine import chunks, programs
from metrix._engine.placement import Placement
from metrix.inputs._layout import Arrays

pytestmark = pytest.mark.usefixtures("quick_compiles", "xla_route")

CPU = jax.devices("cpu")[0]
MANY = chunks.MIN_ROWS


@pytest.mark.parametrize(
    ("rows", "axis", "mask_shape", "on_host"),
    [
        ((MANY + 3,), -1, None, False),
        ((MANY + 5,), -1, (MANY + 5,), True),
        ((41, 150, 130), 1, (1, 150), False),
        ((27, 30_000), -1, (), False),
        ((3, MANY // 2), 0, None, False),
    ],
)
def test_every_row_counts_once(rng, rows, axis, mask_shape, on_host):
    labels, logits = rng.integers(3, size=rows), rng.standard_normal((*rows, 3), "f4")
    weight = rng.integers(1, 4, size=rows[:1]).astype("f4")
    mask = None if mask_shape is None else np.asarray(rng.random(mask_shape) < 0.9)
    batch = labels, np.ascontiguousarray(np.moveaxis(logits, -1, axis)), mask, weight
    metric = metrix.create(["acc", "ce"], from_logits=True, axis=axis)
    with jax.default_device(CPU):
        metric.update(*(batch if on_host else jax.device_put(batch, CPU)))

    kept = (np.ones(rows[::-1]) * weight * (1 if mask is None else mask.T)).T
    losses = -np.take_along_axis(log_softmax(logits.astype("f8"), -1), labels[..., None], -1)
    accuracy, loss = metric.metrics
    assert accuracy.num_inst == kept.sum()
    assert accuracy.sum_metric == (kept * (logits.argmax(-1) == labels)).sum()
    assert loss.get()[1] == pytest.approx(np.average(losses[..., 0], weights=kept), rel=1e-6)


def test_temporary_memory_does_not_grow_with_the_rows():
    spec = metrix.CrossEntropy(from_logits=True)._store.spec
    batch = Arrays(jax.ShapeDtypeStruct((2**24,), "i4"), jax.ShapeDtypeStruct((2**24, 2), "f4"))
    with jax.default_device(CPU):
        program = programs.update((programs.Reader(spec),), Placement.default())
        compiled = program.lower([spec.pack(spec.empty)], batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**23
