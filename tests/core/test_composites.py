"""Every member of a composite gets its own inputs, and all get the same rows."""

import copy
import gc
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import metrix
from metrix._engine.dispatcher import Dispatcher

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_way_to_the_members_is_built_once(monkeypatch):
    sizes, real = [], Dispatcher.__init__
    monkeypatch.setattr(Dispatcher, "__init__", lambda *a: sizes.append(len(a[1])) or real(*a))
    metric = metrix.create([metrix.Mean(name=f"given {n}") for n in range(150)])
    for n in range(150):
        metric.add(metrix.Mean(name=f"added {n}"))
    assert len(metric.get()[0]) == 300
    assert sizes == [150, 300]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_members_of_a_copy_have_seen_the_same_rows(duplicate):
    class Between:
        """Another thread updates the composite between the copies of two members."""

        def __reduce__(self):
            other = threading.Thread(target=metric.update, args=(None, np.ones(1)))
            other.start()
            other.join()
            return list, ()

    metric = metrix.create([metrix.Sum(name="a"), metrix.Sum(name="b")])
    metric.metrics[0].note = Between()
    metric.update(None, np.ones(5))
    assert duplicate(metric).get()[1] == [5, 5]
    assert metric.get()[1] == [6, 6]


def test_a_shallow_copy_gains_members_alone():
    metric = metrix.create(["acc"])
    twin = copy.copy(metric)
    twin.add("f1")
    twin.update([1], [1])
    assert (metric.get(), twin.get()[0]) == ((["accuracy"], [1]), ["accuracy", "f1"])


def test_dropped_composites_leave_nothing_behind():
    accuracy, batch = metrix.Accuracy(), (np.zeros(4, int), np.ones((4, 10), "f4"))

    def held_after(count):
        for _ in range(count):
            metrix.create([accuracy]).update(*batch)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(20)
    tracemalloc.start()
    try:
        assert held_after(120) < 4e6
    finally:
        tracemalloc.stop()
    assert accuracy.num_inst == 4 * 140


def test_a_metric_of_plain_values_picks_the_entry_of_its_name():
    metric = metrix.create([metrix.Mean(name="loss"), metrix.Mean(name="grad_norm")])
    metric.update_dict({}, {"loss": 1.0, "grad_norm": 3.0})
    with pytest.raises(KeyError, match="grad_norm has no entry among"):
        metric.update_dict({}, {"loss": 1.0, "grad": 3.0})
    assert metric.get()[1] == [1, 3]


@pytest.mark.parametrize(
    "members",
    [
        [metrix.Loss(output_names=["loss"]), metrix.Accuracy()],
        [metrix.Accuracy(output_names=["a"]), metrix.F1(output_names=["b"])],
        [metrix.Accuracy(label_names=["a"]), metrix.F1(label_names=["b"])],
    ],
)
def test_members_that_name_different_inputs_cannot_share_one(members):
    metric, batch = metrix.create(members), (np.array([1]), np.array([[0.2, 0.8]]))
    with pytest.raises(ValueError, match="pass two dicts to update_dict"):
        metric.update(*batch)
    with pytest.raises(ValueError, match="pass two dicts to update_dict"):
        metric.accumulate(metric.init(), *batch)


def test_members_that_agree_on_their_input_can():
    metric = metrix.create([metrix.Accuracy(output_names=["scores"]), metrix.F1()])
    metric.update([1], [[0.2, 0.8]])
    assert metric.get()[1] == [1, 1]
