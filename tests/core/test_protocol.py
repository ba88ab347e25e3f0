"""MXNet's `EvalMetric` protocol."""

import copy
import inspect
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import metrix
from tests.metrics.catalogue import EVERY

pytestmark = pytest.mark.usefixtures("quick_compiles")

LABELS, SCORES = np.array([0, 1, 1]), np.array([[0.3, 0.7], [0.0, 1.0], [0.4, 0.6]])


def test_the_window_and_the_epoch():
    metric = metrix.Accuracy()
    metric.update([1] * 4, [1] * 4)
    metric.reset_local()
    metric.update([1] * 4, [1, 0, 0, 0])
    assert (metric.get(), metric.get_global()) == (("accuracy", 0.25), ("accuracy", 0.625))
    assert metric.get_name_values() == [("accuracy", 0.25)]
    assert metric.get_global_name_values() == [("accuracy", 0.625)]
    assert (metric.sum_metric, metric.num_inst) == (1, 4)
    assert (metric.global_sum_metric, metric.global_num_inst) == (5, 8)
    assert str(metric) == "EvalMetric: {'accuracy': 0.25}"
    metric.reset()
    assert np.isnan([metric.get()[1], metric.get_global()[1]]).all()


@pytest.mark.parametrize(
    "spec",
    [
        "TOP_K_ACCURACY_3",
        {"metric": "TopKAccuracy", "top_k": 3},
        '{"metric": "top_k_acc", "top_k": 3}',
        '["top_k_accuracy", {"top_k": 3}]',
    ],
)
def test_create(spec):
    assert metrix.create(spec).get_config() == metrix.create(metrix.TopKAccuracy, 3).get_config()


def test_a_display_name_makes_its_variant():
    for name in ("f1_macro", "recall_per_class", "cohen_kappa_linear", "fbeta_0.5_micro"):
        assert metrix.create(name, num_classes=3).name == name
    for name in ("quantile_0.9", "std_1", "fbeta_2"):
        assert metrix.create(**metrix.create(name).get_config()).name == name


def test_create_takes_the_names_that_the_commands_do():
    names = [metrix.create(each).name for each in ("top5", "Top-3", "cross_entropy")]
    assert names == ["top_k_accuracy_5", "top_k_accuracy_3", "cross-entropy"]


@pytest.mark.parametrize("name", [name for name in EVERY if "soft" not in name])
def test_a_class_takes_every_option_that_it_lists(name):
    metric = EVERY[name]()
    if "ignore_label" in inspect.signature(type(metric)).parameters:
        assert metrix.create(metric.get_config() | {"ignore_label": 7}).ignore_label == 7
    else:
        assert "ignore_label:" not in type(metric).__doc__


def test_a_setting_leaves_an_attribute_of_a_subclass_alone():
    class Gated(metrix.Accuracy):
        def __init__(self):
            self.threshold = 3
            super().__init__()

    assert (Gated().threshold, Gated().inputs.threshold) == (3, None)


def test_a_setting_leaves_what_a_subclass_defines_alone():
    class Gated(metrix.F1):
        num_classes = 5

        def threshold(self):
            return 3

    assert (Gated().num_classes, Gated().threshold(), Gated().inputs.num_classes) == (5, 3, 2)


@pytest.mark.parametrize(
    ("base", "own"),
    [
        (metrix.TopKAccuracy, {"top_k": 2}),
        (metrix.CrossEntropy, {"soft_labels": True}),
        (metrix.MAE, {"num_outputs": 3}),
        (metrix.MCC, {"average": "mine"}),
        (metrix.ExactMatch, {"normalize": True, "_normalize": True}),
    ],
)
def test_an_attribute_of_a_subclass_is_never_taken_for_a_setting(base, own):
    class Own(base):
        def __init__(self):
            vars(self).update(own)
            super().__init__()

    assert (Own().default_name, Own().inputs) == (base().default_name, base().inputs)
    assert base is metrix.TopKAccuracy or own.items() <= vars(Own()).items()


@pytest.mark.parametrize("base", [metrix.MAE, metrix.PearsonCorrelation])
def test_a_subclass_keeps_inputs_of_its_own(base):
    class Own(base):
        def __init__(self):
            self.inputs = mine
            super().__init__()

    mine = metrix.inputs.Pairs()
    assert Own().inputs is mine


def test_a_built_in_metric_calls_the_constructor_of_a_later_base():
    class Logged(metrix.Metric):
        def __init__(self, *args, **kwargs):
            self.log = []
            super().__init__(*args, **kwargs)

    class LoggedF1(metrix.F1, Logged):
        pass

    assert (LoggedF1("mine").name, LoggedF1().log) == ("mine", [])


def test_create_explains_itself():
    with pytest.raises(ValueError, match="did you mean 'accuracy'"):
        metrix.create("acuracy")
    with pytest.raises(TypeError, match=r"TopKAccuracy\(\) got .*top_kk"):
        metrix.create("top_k_acc", top_kk=2)
    with pytest.raises(ValueError, match="named 'accuracy'; give one another name="):
        metrix.create(["acc", ["accuracy"]])


def test_a_composite_is_flat_and_its_members_keep_their_own_state():
    accuracy = metrix.Accuracy()
    metric = metrix.CompositeEvalMetric([accuracy])
    metric.update(LABELS, SCORES)
    metric.add(["f1", "mcc"])
    metric.update(LABELS[1:], SCORES[1:])
    accuracy.update([0], [1])
    assert metric.get() == (["accuracy", "f1", "mcc"], [4 / 6, 1.0, 0.0])
    assert metric.get_metric(0) is metric.get_metric(accuracy.name) is accuracy
    with pytest.raises(KeyError, match="no member 'f2'"):
        metric.get_metric("f2")
    assert metrix.create(json.dumps(metric.get_config())).get()[0] == metric.get()[0]


def test_update_dict_picks_for_each_member():
    metric = metrix.create(
        [
            metrix.Accuracy(label_names=["class"], output_names=["scores"]),
            metrix.MAE(label_names=["size"], output_names=["guess"]),
        ]
    )
    labels = {"class": LABELS, "size": np.zeros(3)}
    metric.update_dict(labels, {"scores": SCORES, "guess": np.ones(3)})
    with pytest.raises(KeyError, match="guess"):
        metric.update_dict(labels, {"scores": SCORES[::-1]})
    assert metric.get()[1] == [2 / 3, 1.0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_apart(duplicate):
    metric = metrix.create(["acc", "f1"])
    metric.update(LABELS, SCORES)
    metric.reset_local()
    metric.update(LABELS[:1], SCORES[:1])
    twin = duplicate(metric)
    twin.update(LABELS[1:], SCORES[1:])
    assert (metric.get()[1][0], twin.get()[1][0], twin.get_global()[1][0]) == (0, 2 / 3, 2 / 3)


@metrix.register
@metrix.alias("hits")
class WindowOnly(metrix.EvalMetric):
    def __init__(self, name="window_only", **kwargs):
        super().__init__(name, **kwargs)

    def update(self, labels, preds):
        self.sum_metric += (np.argmax(preds, 1) == labels).sum()
        self.num_inst += len(labels)


class WithGlobals(metrix.EvalMetric):
    def __init__(self):
        super().__init__("with_globals", has_global_stats=True)

    def update(self, labels, preds):
        hits = (np.argmax(preds, 1) == labels).sum()
        self.sum_metric += hits
        self.global_sum_metric += hits
        self.num_inst += len(labels)
        self.global_num_inst += len(labels)


def test_subclasses_in_mxnets_style():
    metric = metrix.create(["acc", "HITS", WithGlobals])
    metric.update(LABELS, SCORES)
    metric.reset_local()
    metric.update(LABELS, SCORES, mask=[1, 0, 1])
    assert (metric.get()[1], metric.get_global()[1]) == ([0.5] * 3, [0.6] * 3)
    with pytest.raises(TypeError, match="takes no weight="):
        metric.update(LABELS, SCORES, weight=[1, 2, 3])
    assert metric.get_global()[1] == [0.6] * 3
    with pytest.raises(TypeError, match="works only through update"):
        metric.init()


def test_a_subclass_of_a_built_in_metric():
    class FirstOutput(metrix.Accuracy):
        def update(self, labels, preds):
            super().update(labels[0], preds[0])

    metric = metrix.create([FirstOutput()])
    metric.update([jnp.asarray(LABELS)], [jnp.asarray(SCORES), None])
    assert metric.get() == (["accuracy"], [2 / 3])


def test_update_dict_takes_lists_frames_and_masks():
    class Sizes(metrix.EvalMetric):
        def update(self, labels, preds):
            self.sum_metric, self.num_inst = len(labels[0]), 1

    metric = metrix.create([metrix.MAE(), Sizes("sizes", label_names=["y"])])
    metric.update_dict(pd.DataFrame({"y": [1, 2, 3]}), {"p": [1, 4, 9]}, mask=[1, 1, 0])
    assert metric.get()[1] == [1, 2]


@pytest.mark.parametrize("ones", [np.ones, jnp.ones, torch.ones])
def test_a_subclass_adds_in_64_bits_whatever_it_is_fed(ones):
    metric = WindowOnly()
    metric.sum_metric += 2**24 * ones(())
    metric.sum_metric += ones(())
    assert metric.sum_metric == 2**24 + 1


def test_settings_are_fixed():
    with pytest.raises(AttributeError, match="make a new metric"):
        metrix.Accuracy().ignore_label = 0


@pytest.mark.parametrize("option", ["from_logits", "threshold", "average", "ignore_label"])
def test_no_option_can_be_set_to_no_effect(option):
    with pytest.raises(AttributeError, match=f"{option} is compiled into f1"):
        setattr(metrix.F1(), option, 1)


def test_a_list_gives_from_logits_to_every_member():
    metric = metrix.create(["acc", "top_k_accuracy_2", "ce"], from_logits=True)
    metric.update([1], [[3.0, 3.0, -np.inf]])
    assert metric.get()[1] == pytest.approx([0, 1, np.log(2)])
