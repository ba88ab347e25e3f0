"""`result`, `clone`, `merge`, `evaluate`, class names, and what a metric shows of itself."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import metrix
from metrix.accumulators import Moments
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAMES = ["dog", "cat", "<bird>"]
LABELS, GUESSES = ["cat", "dog", "<bird>", "cat", "dog"], ["cat", "cat", "<bird>", "dog", "dog"]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical])
def test_classes_by_name(kind):
    metric = metrix.create(["acc", "f1_per_class", "confusion_matrix"], class_names=NAMES)
    metric.update(kind(LABELS), kind(GUESSES))
    scores = sk.f1_score(LABELS, GUESSES, labels=NAMES, average=None)
    wanted = {f"f1_per_class/{name}": score for name, score in zip(NAMES, scores, strict=True)}
    assert_close(metric.result(), {"accuracy": 0.6} | wanted)


def test_names_go_with_scores_ids_and_masks():
    metric = metrix.TopKAccuracy(1, class_names=NAMES)
    metric.update(["cat", None], np.eye(3)[:2][::-1], mask=[1, 0])
    metric.update([2], np.eye(3)[:1])
    assert metric.get()[1] == 0.5
    metric.update(["Cat"], np.eye(3)[:1])
    with pytest.raises(metrix.InvalidInputError, match="1 row had a label that is none of class_n"):
        metric.get()
    with pytest.raises(ValueError, match="have 2 classes along axis -1, not 3"):
        metric.update(["cat"], [[0, 1]])
    with pytest.raises(ValueError, match="num_classes is 2, but there are 3"):
        metrix.F1(num_classes=2, class_names=NAMES)


def test_finalize_may_give_named_values():
    class Summary(metrix.Std):
        def finalize(self, state: Moments):
            return {"mean": state.mean, "variance": state.variance}

    metric = metrix.create([Summary(name="x"), metrix.PerGroup(Summary(name="g"), 2)])
    metric.update(None, [1, 5, 6], group=[0, 0, 1])
    found = metric.result()
    assert_close([found["x/mean"], found["x/variance"]], [4, 14 / 3])
    assert (found["g/variance_by_group/0"], found["g/mean_all_groups"]) == (4, 4)


def test_merge_and_clone():
    def total(_, values):
        return values.sum(), len(values)

    first = metrix.create(["sum", metrix.np(total)])
    first.update(None, [1.0])
    first.reset_local()
    first.update(None, [2.0])
    second = first.clone()
    second.update(None, [6.0])
    merged = metrix.merge([first, second, first.clone()])
    assert (merged.get()[1], merged.get_global()[1]) == ([8, 4], [9, 3])
    assert (first.get_global()[1], second["sum"].get_global()[1]) == ([3, 1.5], 6)
    with pytest.raises(ValueError, match=r"TopKAccuracy\(top_k=2\).*make them the same way"):
        metrix.merge([metrix.TopKAccuracy(2), metrix.TopKAccuracy(3)])


def test_evaluate_leaves_an_instance_alone():
    metric = metrix.MAE()
    metric.update([0], [100])
    assert metrix.evaluate(metric, [0, 0, 0], [1, 3, 9], mask=[1, 1, 0], weight=[3, 1, 1]) == 1.5
    assert metric.get()[1] == 100


def test_a_metric_shows_its_values_whatever_it_holds():
    metric = metrix.create(["acc", "recall_per_class"], class_names=NAMES)
    assert repr(metric) == "<CompositeEvalMetric 'composite'>"
    metric.update(LABELS, GUESSES)
    metric.reset_local()
    assert repr(metric["accuracy"]) == "<Accuracy: accuracy=0.6>"
    assert "<td>recall_per_class/&lt;bird&gt;</td><td>nan</td><td>1</td>" in metric._repr_html_()
    metric.update(["cow"], ["cat"])
    assert repr(metric) == "<CompositeEvalMetric 'composite': reading raises InvalidInputError>"


def test_names_in_a_data_frame_and_beside_numpy_ids():
    labels, guesses = pd.DataFrame({"animal": ["cat", "dog"]}), ["cat", np.int64(0)]
    assert metrix.evaluate("accuracy", labels, guesses, class_names=NAMES) == 1
