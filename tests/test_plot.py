import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")

mpl.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


LABELS, SCORES = [0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]


@pytest.mark.parametrize("name", ["auroc", "average_precision", "ece"])
def test_curves(name):
    metric = metrix.create(name, name="$not math")
    metric.update(LABELS, SCORES)
    ax = metrix.plot(metric)
    ax.figure.canvas.draw()
    assert ax.get_title() == f"$not math = {metric.get()[1]:.4f}"
    drawn = [line.get_xydata().T for line in ax.lines if line.get_linestyle() == "-"]
    np.testing.assert_array_equal(drawn, [metric.curve()[:2]])


def test_confusion_matrix_on_given_axes():
    metric = metrix.ConfusionMatrix(threshold=0.5)
    metric.update(LABELS, SCORES)
    _, ax = pyplot.subplots()
    assert metrix.plot(metric, ax) is ax
    assert [text.get_text() for text in ax.texts] == ["2", "0", "1", "1"]
    with pytest.raises(TypeError, match="plot draws a ConfusionMatrix"):
        metrix.plot(metrix.Accuracy())


def test_classes_and_groups_are_named_and_groups_have_their_intervals(rng):
    names = ["cat", "$dog$"]
    labels, preds = rng.choice(names, (2, 80))
    matrix = metrix.ConfusionMatrix(class_names=names)
    groups = metrix.Bootstrap(metrix.PerGroup(metrix.Accuracy(class_names=names), names))
    matrix.update(labels, preds)
    groups.update(labels, preds, group=labels)
    for metric in (matrix, groups):
        ax = metrix.plot(metric)
        assert [each.get_text() for each in ax.get_yticklabels()] == ["cat", r"\$dog\$"]
    drawn = [tuple(line[:, 0]) for line in ax.collections[0].get_segments()]
    assert drawn == [groups.intervals()[f"accuracy_by_group/{name}"] for name in names]
