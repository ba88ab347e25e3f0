import copy

import jax.numpy as jnp
import numpy as np
import pytest

import metrix
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_window_is_the_last_updates_wherever_their_rows_lie(rng, tmp_path):
    metric, seen = metrix.Rolling("std", last=3), []
    for step in range(12):
        seen.append(rng.normal(step, size=[5, 20_000, 7][step % 3]).astype("f4"))
        if step % 3 == 2:
            metric.merge_state(metric.accumulate(metric.init(), None, seen[-1]))
        else:
            metric.update(None, jnp.asarray(seen[-1]) if step % 3 else seen[-1])
        assert_close(metric.get()[1], np.concatenate(seen[-3:]).astype("f8").std())
        assert_close(metric.get_global()[1], np.concatenate(seen).astype("f8").std())
        if step == 4:
            metrix.save(metric, tmp_path / "m")
            metric = metrix.load(tmp_path / "m")
        if step == 7:
            fresh = metric.clone()
            fresh.load_state_dict(copy.deepcopy(metric).state_dict())
            metric = fresh


def test_a_nan_rolls_out_of_the_window():
    metric = metrix.Rolling("mean", last=2)
    for value in (np.nan, 1.0, 3.0):
        metric.update(None, value)
    assert (metric.get()[1], metric.invalid_counts()) == (2, {"nan_prediction": 1})


def test_in_and_around_a_collection():
    inner = metrix.Collection(loss="mean", twice=metrix.derived(lambda loss: 2 * loss))
    beside = metrix.Collection(loss="mean", recent=metrix.Rolling("mean", 1).on(values="loss"))
    around = metrix.Rolling(inner, last=2)
    for loss in (1.0, 2.0, 6.0):
        around.update(loss=loss)
        beside.update(loss=loss)
    assert around.result(local=True) == {"loss": 4, "twice": 8}
    assert beside.result(local=True) == {"loss": 3, "recent": 6}
    around.reset_local()
    around.update(loss=7.0)
    assert (around.get()[1], around.get_global()[1]) == ([7, 14], [4, 8])


def test_limits():
    with pytest.raises(TypeError, match="leave name= out"):
        metrix.Rolling(["mean", "max"], name="recent")
    with pytest.raises(ValueError, match="pass a lower last="):
        metrix.Rolling(metrix.ConfusionMatrix(num_classes=1000), last=100)
    with pytest.raises(TypeError, match="Rolling goes outermost"):
        metrix.PerGroup(metrix.Rolling("mean"), 2)
