"""Subclasses as people write them for MXNet give the right value, or say what to change."""

import copy
import pickle
import threading

import numpy as np
import pytest

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")


class ErrorRate(metrix.Accuracy):
    def get(self):
        name, value = super().get()
        return name, 1 - value


class BothErrorRates(ErrorRate):
    def get_global(self):
        name, value = super().get_global()
        return name, 1 - value


@pytest.mark.parametrize("cls", [ErrorRate, BothErrorRates])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: metrix.create([m])])
def test_an_overridden_get_serves_every_reading(cls, wrap):
    metric = wrap(cls(name="error"))
    metric.update([1] * 4, [1] * 4)
    metric.reset_local()
    metric.update([1] * 4, [1, 0, 0, 0])
    assert metric.get_name_value() == [("error", 0.75)]
    assert metric.get_global_name_value() == [("error", 0.375)]
    assert metric.compute(metric.accumulate(metric.init(), [1], [1])) == {"error": 0}


def test_a_wrapper_never_passes_over_an_overridden_get():
    with pytest.raises(TypeError, match=r"ErrorRate's own update\(\) or get\(\)"):
        metrix.PerGroup(ErrorRate(), 2)


class Counters(metrix.EvalMetric):
    def __init__(self):
        super().__init__("counters")

    def reset(self):
        self.hits = self.rows = 0

    def update(self, labels, preds):
        self.hits += np.equal(labels, preds).sum()
        self.rows += len(labels)

    def get(self):
        return self.name, self.hits / self.rows


def test_own_counters_refuse_a_new_window_and_lose_nothing():
    metric = Counters()
    metric.update([1, 1], [1, 0])
    with pytest.raises(TypeError, match=r"state of its own \(hits, rows\); add to sum_metric"):
        metric.reset_local()
    assert metric.get() == metric.get_global() == ("counters", 0.5)


def test_own_windows_have_no_global_value_until_reset():
    class Windows(Counters):
        def reset_local(self):
            self.hits = self.rows = 0

    metric = Windows()
    metric.update([1, 1], [1, 0])
    metric.reset_local()
    metric.update([1], [1])
    assert metric.get()[1] == 1
    with pytest.raises(TypeError, match="has no global value"):
        metric.get_global()
    metric.reset()
    metric.reset_local()  # An empty window loses nothing.
    metric.update([1], [0])
    assert metric.get_global()[1] == 0


def test_totals_that_are_set_from_own_counters_are_refused():
    class Assigned(Counters):
        get = metrix.EvalMetric.get

        def update(self, labels, preds):
            super().update(labels, preds)
            self.sum_metric, self.num_inst = self.hits, self.rows

    metric = Assigned()
    metric.update([1, 1], [1, 0])
    metric.reset_local()
    with pytest.raises(TypeError, match="did not clear hits, rows"):
        metric.update([1], [1])
    assert metric.get_global()[1] == 0.5


def test_so_are_totals_that_only_one_branch_sets():
    class Pooled(Counters):
        get, average = metrix.EvalMetric.get, "micro"

        def update(self, labels, preds):
            super().update(labels, preds)
            if self.average == "macro":
                self.sum_metric += self.hits / self.rows
                self.num_inst += 1
            else:
                self.sum_metric, self.num_inst = self.hits, self.rows

        def reset(self):
            self.sum_metric = self.num_inst = self.hits = self.rows = 0

    metric = Pooled()
    metric.update([1, 1], [1, 0])
    metric.reset_local()
    with pytest.raises(TypeError, match="did not clear hits, rows"):
        metric.update([1], [1])


class ByString(Counters):
    def get(self):
        return self.name, sum(getattr(self, name) for name in ["hits"]) / (self.num_inst + 1)


class ByFormula(Counters):
    def __init__(self):
        self.formula = Counters.get
        super().__init__()

    def get(self):
        return self.formula(self)


class Delegating(metrix.EvalMetric):
    def __init__(self):
        self.inner = metrix.Accuracy()
        super().__init__("delegating")

    def update(self, labels, preds):
        self.inner.update(labels, preds)

    def get(self):
        return self.inner.get()


class Uncompiled(metrix.Accuracy):
    rows = 0

    def update(self, labels, preds):
        self.rows += len(labels)

    def get(self):
        return self.name, self.rows


@pytest.mark.parametrize("cls", [ByString, ByFormula, Delegating, Uncompiled])
def test_own_counters_are_found_however_get_reaches_them(cls):
    metric = cls()
    metric.update([1, 1], [1, 0])
    with pytest.raises(TypeError, match="cannot start a new window"):
        metric.reset_local()
    with pytest.raises(TypeError, match="also keeps"):
        metrix.merge([metric, metric])


class Locked(metrix.EvalMetric):
    """Its own state is no part of its value, and its lock has a name that metrix might want."""

    def __init__(self):
        self._lock = threading.Lock()
        super().__init__("locked")

    def reset(self):
        super().reset()
        self.calls = 0

    def update(self, labels, preds, **_):
        with self._lock:
            self.calls += 1
            self.sum_metric += np.sum(preds)
            self.num_inst += len(preds)

    def get(self):
        with self._lock:
            return self.name, super().get()[1] ** 0.5


def test_a_lock_is_no_obstacle(tmp_path):
    metric = Locked()
    metric.update(None, [1.0])
    metric.reset_local()
    metric.update(None, [49.0])
    metrix.save(metric, tmp_path / "m")
    loaded = metrix.load(tmp_path / "m", like=Locked())
    for each in (metric, loaded, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert (each.get()[1], each.get_global()[1], each.calls) == (7, 5, 2)


def test_a_mask_is_not_lost_in_kwargs():
    metric = metrix.create([Locked()])
    metric.update(None, np.array([4.0, 100.0]), mask=[1, 0])
    assert metric.get()[1] == [2]


def test_a_built_in_mean_whose_totals_are_kept_by_hand():
    class ByHand(metrix.Accuracy):
        def reset(self):
            super().reset()
            self.sum_metric, self.num_inst = 0.0, 0

        def update(self, labels, preds):
            self.sum_metric += preds
            self.num_inst += 1

    metric = ByHand()
    metric.update(None, 1.0)
    metric.reset_local()
    metric.update(None, 0.5)
    assert (metric.get()[1], metric.get_global()[1]) == (0.5, 0.75)


def both_values(metric):
    metric.update(None, [1.0])
    metric.reset_local()
    metric.update(None, [49.0])
    return metric.get()[1], metric.get_global()[1]


def test_a_reset_local_that_holds_the_lock_of_reset_and_get():
    class Careful(Locked):
        def reset(self):
            assert self._lock.acquire(blocking=False)
            super().reset()
            self._lock.release()

        def reset_local(self):
            with self._lock:
                super().reset_local()

    assert both_values(Careful()) == (7, 5)


def test_a_reset_that_calls_reset_local_and_takes_arguments():
    class Layered(Locked):
        def reset(self, calls=0):
            self.reset_local()
            self.calls = calls
            return self

    assert both_values(Layered().reset(calls=3)) == (7, 5)


def test_a_new_window_does_not_call_reset():
    resets = []

    class Noisy(metrix.EvalMetric):
        def reset(self):
            super().reset()
            resets.append(self.name)
            self.calls = 0

        def update(self, labels, preds):
            self.calls += 1
            self.sum_metric = float(self.sum_metric) + preds[0]
            self.num_inst += 1

    assert both_values(Noisy("noisy")) == (49, 25)
    assert resets == ["noisy"]


@pytest.mark.parametrize(
    "use", [metrix.sync, lambda m: metrix.merge([m, m]), lambda m: m.reset_local()]
)
@pytest.mark.parametrize("base", [metrix.EvalMetric, metrix.Mean])
def test_what_reset_clears_outside_the_metric_is_left_alone(use, base):
    outside = []

    class Sharing(base):
        seen = []  # noqa: RUF012

        def reset(self):
            super().reset()
            self.seen.clear()
            outside.clear()
            Sharing.count = 0

        def get(self):
            return super().get()

    metric = Sharing("sharing")
    Sharing.seen.append(1)
    outside.append(2)
    Sharing.count = 3
    use(metric)
    assert (Sharing.seen, outside, Sharing.count) == ([1], [2], 3)


@pytest.mark.parametrize(
    "clear", [lambda m: setattr(m, "kept", []), lambda m: m.forget(), lambda m: m.kept.clear()]
)
@pytest.mark.parametrize("base", [metrix.EvalMetric, metrix.Mean])
def test_own_state_is_found_however_reset_clears_it(clear, base):
    class Keeping(base):
        def __init__(self):
            self.kept, self.thresholds = [], [0.5]
            super().__init__("keeping")

        def reset(self):
            super().reset()
            assert self.thresholds
            clear(self)

        def forget(self):
            del self.kept[:]

    metric = Keeping()
    metrix.merge([metric, metric])
    metric.kept.append(1)
    with pytest.raises(TypeError, match="also keeps kept"):
        metrix.merge([metric, metric])


def test_own_counters_that_only_get_name_value_reads():
    class Pairs(Counters):
        get = metrix.EvalMetric.get

        def get_name_value(self):
            return [Counters.get(self)]

    metric = Pairs()
    metric.update([1], [1])
    with pytest.raises(TypeError, match="state of its own"):
        metric.reset_local()


def test_counters_that_only_the_constructor_sets_refuse_a_new_window():
    class NoReset(Counters):
        reset = metrix.EvalMetric.reset
        hits = rows = 0

    metric = NoReset()
    metric.update([1, 1], [1, 0])
    with pytest.raises(TypeError, match="cannot start a new window of NoReset"):
        metric.reset_local()


class Share(metrix.EvalMetric):
    def update(self, labels, preds):
        self.sum_metric += sum(preds)
        self.num_inst += len(preds)


def test_a_reset_from_a_mixin_clears_the_epoch():
    class Mixin:
        def reset(self):
            self.sum_metric, self.num_inst = 0.0, 0

    metric = type("Mixed", (Mixin, Share), {})("share")
    metric.update(None, [1])
    metric.reset_local()
    metric.reset()
    metric.update(None, [0, 1])
    assert metric.get_global()[1] == 0.5


@pytest.mark.parametrize("base", [Share, metrix.Mean])
def test_an_overridden_get_name_value_serves_the_epoch(base):
    class Percent(base):
        def get_name_value(self):
            return [(name, 100 * value) for name, value in super().get_name_value()]

    metric = Percent("share")
    metric.update(None, [1])
    metric.reset_local()
    metric.update(None, [0])
    assert metric.get_global_name_value() == [("share", 50)]


def test_a_batch_that_one_member_refuses_reaches_none():
    class Refuses(Share):
        def update(self, labels, preds):
            raise ValueError("no")

    metric = metrix.create([Share("first"), Refuses("second"), "sum"])
    with pytest.raises(ValueError, match="no"):
        metric.update(None, [1.0])
    assert [member.num_inst for member in metric.metrics] == [0, 0, 0]
