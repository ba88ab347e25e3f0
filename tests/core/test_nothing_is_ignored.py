"""Arguments, settings and names are heeded or refused, and never passed over."""

import functools
import pickle
import re
import types

import jax.numpy as jnp
import jiwer
import numpy as np
import pytest

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Plain(metrix.EvalMetric):
    def update(self, labels, preds):
        self.num_inst += 1


@pytest.mark.parametrize(
    "metric", [metrix.MAE(), Plain("plain"), metrix.create(["mae", Plain("p")])]
)
def test_groups_that_nothing_reads_are_refused(metric):
    batch, calls = (np.ones(1), np.ones(1)), []
    calls.append(lambda: metrix.evaluate(metric, *batch, group=[0]))
    calls.append(lambda: metrix.Collection(mae="mae").update(*batch, group=[0]))
    calls.append(lambda: metric.update_dict({"y": batch[0]}, {"p": batch[1]}, group=[0]))
    calls.append(lambda: metric.update(*batch, group=[0]))
    if isinstance(metric, metrix.MAE):
        calls.append(lambda: metric.accumulate(metric.init(), *batch, group=[0]))
    for call in calls:
        with pytest.raises(TypeError, match="group"):
            call()


def test_one_member_that_reads_groups_is_enough():
    metric = metrix.create(["mse", Plain("plain"), metrix.PerGroup("mae", 2)])
    metric.update([0, 0], [1, 3], group=[0, 1])
    assert (metric.result()["mse"], metric.result()["mae_by_group/1"]) == (5, 3)


def test_settings_that_summarize_reads_are_never_stale():
    class Scaled(metrix.Mean):
        k, shift = 1, 0

        def __init__(self):
            self._sign = 1
            super().__init__()

        def factor(self):
            return self.k * self._sign

        def summarize(self, rows):
            return metrix.accumulators.Average.of(rows.values * self.factor(), rows.weights)

        def finalize(self, state):
            return state.value + self.shift

    old, unused = Scaled(), Scaled()
    old.update(None, [2.0])
    for name in ("k", "_sign"):
        with pytest.raises(AttributeError, match=f"{name} is compiled into scaled"):
            setattr(old, name, 10)
    Scaled.k, old.shift = 10, 0.5
    assert (old.get()[1], metrix.evaluate(Scaled(), None, [2.0])) == (2.5, 20)
    assert (unused.k, metrix.evaluate(unused, None, [2.0, 2.0])) == (1, 2)
    with pytest.raises(ValueError, match=r"with k=1 .* with k=10"):
        metrix.merge([old, Scaled()])


def test_a_function_reads_the_constants_of_its_time():
    def scaled(_, preds):
        return factor * preds

    for factor in (1, 10):
        assert metrix.evaluate(metrix.from_function(scaled), None, [2.0]) == 2 * factor


def times(factor):
    return metrix.from_function(lambda _, preds: factor * preds, name="f")


def reading(held, read):
    return metrix.from_function(lambda _, preds: read(held) * preds, name="f")


def scaled_by(settings):
    return metrix.from_function(lambda _, preds: settings.k * preds, name="f")


def made_in_a_loop():
    return [metrix.from_function(lambda _, x: k * x, name="f") for k in (1, 2)]  # noqa: B023


def normalizing(*functions):
    return [metrix.WER(normalize=each) for each in functions]


@pytest.mark.parametrize(
    "make",
    [
        made_in_a_loop,
        lambda: [times(jnp.array(factor)) for factor in (1, 2)],
        lambda: [reading({"k": [k]}, lambda x: x["k"][0]) for k in (1, 2)],
        lambda: [scaled_by(types.SimpleNamespace(k=k)) for k in (1, 2)],
        lambda: normalizing(*(jiwer.Compose([x]) for x in (jiwer.ToLowerCase(), jiwer.Strip()))),
        lambda: normalizing(*(jiwer.Compose([jiwer.SubstituteWords({"a": x})]) for x in "bc")),
        lambda: normalizing(*(functools.partial(re.compile(x).sub, "") for x in "ab")),
        lambda: normalizing(*(lambda text, x=x: x.sub("", text) for x in map(re.compile, "ab"))),
        lambda: (times(1), metrix.from_function(lambda _, preds: -preds, name="f")),
        lambda: (times(1), times(2)),
        lambda: [metrix.PerGroup(times(factor), 2) for factor in (1, 2)],
        lambda: [metrix.WER(normalize=f) for f in (lambda x: x.lower(), lambda x: x.strip())],
        lambda: [metrix.Collection(m=metrix.Mean().on(values=key)) for key in "ab"],
        lambda: [metrix.Collection(m=metrix.Mean().on(**on)) for on in ({}, {"mask": None})],
    ],
)
def test_merge_tells_metrics_of_one_name_apart(make):
    with pytest.raises(ValueError, match="cannot merge"):
        metrix.merge(make())
    assert metrix.merge([make()[0], make()[0]]).invalid_counts() == {}


def test_a_function_that_counts_its_calls_merges_with_its_twin():
    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, text):
            self.calls += 1
            return text

    used, twin = normalizing(Counting(), Counting())
    used.update(["a b"], ["a c"])
    assert metrix.merge([used, twin, used.clone()]).get()[1] == 0.5


def test_an_attribute_may_share_its_name_with_one_of_the_rows():
    class Remembering(metrix.Mean):
        def reset(self):
            super().reset()
            self.values, self.weights, self.exact_values = [], [], []

    metric = Remembering()
    for _ in range(2):
        metric.reset()
        metric.update(None, [1, 3])
    assert metric.get()[1] == 2


def test_a_function_that_cannot_roll_stands_beside_the_rolling_members():
    def count(labels, preds):
        return len(preds)

    rolling = metrix.Rolling(["mae"], last=1)
    with pytest.raises(TypeError, match="from_function"):
        rolling.add(count)
    metric = metrix.create([rolling, count])
    for size in (1, 3):
        metric.update(np.zeros(size), np.full(size, size))
    assert metric.get()[1] == [3, 2]


@pytest.mark.parametrize("around", [lambda m: metrix.Collection(first=m), lambda m: [m]])
def test_members_added_to_a_rolling_composite_roll(around):
    metric = metrix.Rolling(around(metrix.Sum(name="first")), last=2)
    for each in (metric, metrix.create(metric.get_config()), pickle.loads(pickle.dumps(metric))):
        each.add(metrix.Mean())
        for x in (1, 2, 6):
            each.update_dict({}, {"first": x, "mean": x})
        assert each.result(local=True) == {"first": 8, "mean": 4}


def test_a_derived_value_serves_two_collections():
    twice = metrix.derived(lambda loss: 2 * loss)
    both = [metrix.Collection(loss=metrix.Mean(), twice=twice) for _ in range(2)]
    for loss, metric in enumerate(both, 1):
        metric.update(loss=loss)
    assert [each["twice"].get()[1] for each in both] == [2, 4]
    assert [each.result()["twice"] for each in both] == [2, 4]


@pytest.mark.parametrize("name", ["weight", "mask", "group"])
def test_data_are_not_taken_for_a_shared_input(name):
    metric = metrix.Collection({name: metrix.Mean(), "height": metrix.Mean()})
    with pytest.raises(TypeError, match=f"would read {name}= as its data"):
        metric.update(**{name: [50, 100], "height": [150, 200]})


def test_a_segmentation_mask_is_not_taken_for_the_shared_one():
    metric = metrix.Collection(dice=metrix.Dice().on(labels="mask"))
    with pytest.raises(TypeError, match="would read mask= as its data"):
        metric.update(preds=[1, 1], mask=[0, 1])


def test_no_value_is_lost_to_another_of_its_name():
    each = metrix.F1(class_names=["micro", "other"], average=None)
    metric = metrix.Collection({"f1": each, "f1/micro": metrix.F1(num_classes=2, average="micro")})
    with pytest.raises(ValueError, match="two values are named 'f1/micro'"):
        metric.result()
    with pytest.raises(ValueError, match="two values are named 'report/support'"):
        metrix.evaluate(["report", metrix.Mean(name="report/support")], [1], [1])
