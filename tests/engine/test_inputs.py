"""Shapes, types, masks and bad values."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import metrix
from tests.metrics.feeding import value

pytestmark = pytest.mark.usefixtures("quick_compiles", "each_route")


@pytest.fixture(params=["host", "pure"])
def read(request):
    """Host batches are flattened and staged by NumPy; others keep their shape into JAX."""

    def run(metric, labels, preds, **extras):
        if request.param == "host":
            metric.update(labels, preds, **extras)
        else:
            metric.merge_state(metric.accumulate(metric.init(), labels, preds, **extras))
        return metric.get()[1]

    return run


def test_ties_go_to_the_lowest_class(read):
    metric = metrix.create(["acc", "top_k_acc_1", "top_k_acc_2", "top_k_acc_9"])
    assert read(metric, [0, 0, 1, 3], [[3, 3, 3, 3]] * 4) == [0.5, 0.5, 0.75, 1]


def test_nan_scores(read):
    metric = metrix.Accuracy()
    with pytest.warns(RuntimeWarning, match="1 row had a NaN prediction") as caught:
        assert np.isnan(read(metric, [0, 1], [[np.nan, 2, 1], [5, 0, 1]]))
    assert caught[0].filename == __file__
    metric.on_invalid = "skip"
    assert (metric.get()[1], metric.invalid_counts()) == (0, {"nan_prediction": 1})


def test_mistakes_are_counted_by_cause_and_nothing_is_lost(read):
    metric = metrix.CrossEntropy(eps=0)
    labels = np.array([3, -1, 2**32 + 1, 0, 0, 0, 0])
    preds = [[0.5, 0.25, 0.25]] * 4 + [[1.5, 0, 0], [1, 0, 0], [1, 0, 0]]
    with pytest.raises(metrix.InvalidInputError, match=r"cross-entropy: .*3 rows had a label"):
        read(metric, labels, preds, weight=[1, 1, 1, 1, 1, -1, np.nan])
    assert metric.invalid_counts() == {"bad_weight": 2, "bad_label": 3, "bad_probability": 1}
    metric.on_invalid = "skip"
    assert metric.get()[1] == pytest.approx(np.log(2))


def test_a_new_window_forgets_mistakes_but_the_epoch_doesnt():
    metric = metrix.Accuracy()
    metric.update([0.5], [0])
    metric.reset_local()
    assert value(metric, [1], [1]) == 1
    with pytest.raises(metrix.InvalidInputError, match="not whole"):
        metric.get_global()


def test_masks_take_a_leading_part_of_the_shape(read):
    values = [[1, 2, 3], [10, 20, np.nan]]
    for mask in ([[1], [0]], [True, False], [[1, 1, 1], [0, 0, 0]]):
        assert read(metrix.Mean(), None, values, mask=mask) == 2
    assert read(metrix.Mean(), None, values, mask=[[1, 0, 0]]) == 5.5
    with pytest.raises(ValueError, match=r"mask has shape \(3,\)"):
        read(metrix.Mean(), None, values, mask=[1, 1, 0])


def test_labels_never_broadcast(read):
    assert read(metrix.MSE(), [[1], [4], [7]], [1, 4, 7]) == 0
    with pytest.raises(ValueError, match="never broadcast"):
        read(metrix.MSE(), [[1, 2]], [[1], [2]])


def test_class_axes(read, rng):
    labels, scores = rng.integers(4, size=(2, 3)), rng.normal(size=(2, 4, 3))
    wanted = (scores.argmax(1) == labels).mean()
    assert read(metrix.Accuracy(axis=1), labels, scores) == wanted
    assert read(metrix.Accuracy(), labels, scores.transpose(0, 2, 1).reshape(6, 4)) == wanted
    with pytest.raises(ValueError, match="pass axis=1"):
        read(metrix.Accuracy(), labels, scores)


def test_a_refused_batch_changes_nothing():
    metric = metrix.create(["mean", "mae"])
    with pytest.raises(ValueError, match=r"MAE: labels \(3,\) and predictions \(2,\)"):
        metric.update([np.ones(2), np.ones(3)], [np.ones(2), np.ones(2)])
    assert [member.num_inst for member in metric.metrics] == [0, 0]


@pytest.mark.parametrize(
    ("labels", "preds", "message"),
    [
        (["cat"], [1], "real numbers"),
        ([1], np.array([1j]), "real numbers"),
        ([1], None, "preds is None"),
        (None, [1], "labels are needed"),
        ([1], {"logits": [1]}, "update_dict"),
        ([1, 2], [[1], [1, 2]], "one array"),
        (pd.array([1, None], "Int64").to_numpy(object), [1, 1], "missing values"),
    ],
)
def test_bad_types(labels, preds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrix.Accuracy().update(labels, preds)


def test_inputs_of_other_libraries():
    metric, scores = metrix.Accuracy(), [[0.25, 0.75], [0.5, 0.25]]
    metric.update(torch.tensor([1, 1]), torch.tensor(scores, requires_grad=True))
    metric.update(torch.tensor([1, 1]), torch.tensor(scores).bfloat16())
    metric.update(pd.Series([1, 1], dtype="Int64"), pd.DataFrame(scores))
    metric.update(np.array([1.0, 1.0], ">f8"), np.asfortranarray(scores))
    metric.update((1, 1), jnp.asarray(scores))
    assert (metric.sum_metric, metric.num_inst) == (5, 10)


def test_update_inside_jit_names_the_way():
    metric = metrix.Mean()
    with pytest.raises(TypeError, match="accumulate"):
        jax.jit(lambda x: metric.update(None, x))(jnp.ones(2))
    assert value(metric, None, [3.0]) == 3


def test_states_of_other_metrics_are_refused():
    with pytest.raises(TypeError, match=r"TopKAccuracy\(top_k=2\).*TopKAccuracy\(top_k=3\)"):
        metrix.TopKAccuracy(2).merge_state(metrix.TopKAccuracy(3).init())


@pytest.mark.parametrize(("start", "more"), [(2**24, 3), (2**31 - 1, 1), (2**62, 5)])
def test_counts_stay_exact(start, more):
    metric = metrix.Accuracy()
    power = metric.accumulate(metric.init(), [1], [1])
    for bit in range(start.bit_length()):
        if start >> bit & 1:
            metric.merge_state(power)
        power = metric.merge(power, power)
    for _ in range(more):
        metric.merge_state(metric.accumulate(metric.init(), [1], [1]))
    assert metric.num_inst == start + more


def test_sparse_narrow_and_pinned_arrays():
    targets = np.array([[1, 0, 1], [0, 1, 0]])
    for sparse in (scipy.sparse.csr_matrix(targets), torch.tensor(targets).to_sparse()):
        metric = metrix.Recall(num_classes=3, multilabel=True, average="micro")
        metric.update(sparse, np.eye(2, 3))
        assert metric.get()[1] == 2 / 3
    metric = metrix.Accuracy()
    for classes in range(2, 6):  # Later class counts are padded, and this type has no infinity.
        metric.update([1], torch.eye(classes)[1:2].to(torch.float8_e4m3fn))
    pinned = jnp.ones(1).sharding.with_memory_kind("pinned_host")
    metric.update(*jax.device_put((np.zeros(1, "i4"), np.float32([[0, 1]])), pinned))
    assert (metric.sum_metric, metric.num_inst) == (4, 5)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_every_read_of_narrow_scores_is_behind_one_barrier(rng, dtype):
    """Without it, a compiler may drop the rounding in one read of the scores and not in another."""
    metric, logits = metrix.Accuracy(), rng.normal(size=(64, 50)).astype("f4")

    def step(labels, logits):
        return metric.accumulate(metric.init(), labels, logits.astype(dtype))

    (call,) = [
        e for e in jax.make_jaxpr(step)(logits.argmax(1), logits).eqns if "jaxpr" in e.params
    ]
    inner, readers = call.params["jaxpr"].jaxpr, []
    scores = next(each for each in inner.invars if each.aval.shape == logits.shape)
    while "optimization_barrier" not in readers:
        (only,) = [e for e in inner.eqns if any(each is scores for each in e.invars)]
        scores, readers = only.outvars[0], [*readers, only.primitive.name]
    assert set(readers) <= {"stop_gradient", "optimization_barrier"}
    rounded = logits.astype(jnp.dtype(dtype)).astype("f4")
    found = metric.compute(jax.jit(step)(logits.argmax(1), logits))
    assert found == {"accuracy": (rounded.argmax(1) == logits.argmax(1)).mean()}
