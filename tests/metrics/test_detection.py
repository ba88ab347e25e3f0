import jax
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import metrix
from tests.metrics.coco import as_coco, scenes, twelve_figures
from tests.metrics.feeding import assert_close

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
]

BOX = [0, 0, 10, 10]
NOTHING = {"boxes": [], "scores": [], "labels": []}


def figures(truth, found, box_format="xywh", **extras):
    return list(metrix.evaluate("coco", truth, found, box_format=box_format, **extras).values())


@pytest.mark.parametrize("options", [{}, {"classes": 1, "detections": 120}])
def test_matches_pycocotools(rng, options):
    truth, found = scenes(rng, 60, **options)
    metric = metrix.DetectionAP(box_format="xywh")
    for start in (40, 0, 20):
        metric.update(truth[start : start + 20], found[start : start + 20])
        metric.reset_local()
    assert_close(metric.get_global()[1], twelve_figures(*as_coco(truth, found)), 1e-9)


def test_thresholds_of_overlap_match_pycocotools(rng):
    truth, found = scenes(rng, 12)
    wanted = twelve_figures(*as_coco(truth, found), thresholds=[0.1, 0.3, 0.75])
    assert_close(figures(truth, found, iou_thresholds=[0.75, 0.1, 0.3]), np.delete(wanted, 1))
    with pytest.raises(ValueError, match="each of iou_thresholds"):
        metrix.DetectionAP(box_format="xywh", iou_thresholds=50)


def test_thresholds_of_overlap_hold_on_a_device():
    truth, found = np.array([[[*BOX, 0]]], "f4"), np.array([[[0, 0, 10, 3, 1, 0]]], "f4")
    assert figures(*jax.device_put((truth, found)), iou_thresholds=[0.3, 0.4])[0] == 0.5


def test_every_form_of_input_gives_the_same(rng):
    truth, found = scenes(rng, 8)
    wanted = twelve_figures(*as_coco(truth, found))

    def with_corners(picture):
        corners = picture["boxes"] + np.pad(picture["boxes"][:, :2], [(0, 0), (2, 0)])
        return {key: torch.tensor(x) for key, x in (picture | {"boxes": corners}).items()}

    assert_close(figures(*(list(map(with_corners, x)) for x in (truth, found)), "xyxy"), wanted)

    def padded(pictures):
        def pad(x, fill):
            return np.concatenate([x, np.full((32 - len(x), *x.shape[1:]), fill)]).astype("f4")

        arrays = {key: np.stack([pad(x[key], np.nan) for x in pictures]) for key in pictures[0]}
        arrays["boxes"][..., :2] += arrays["boxes"][..., 2:] / 2
        arrays["mask"] = ~np.isnan(arrays["labels"])
        mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,))
        return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("data")))

    sharded = padded(truth), padded(found)
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        assert_close(figures(*sharded, "cxcywh"), wanted)
    with jax.set_mesh(sharded[0]["boxes"].sharding.mesh):
        assert_close(figures(*sharded, "cxcywh"), wanted)
    plain = {key: sharded[0][key] for key in ("boxes", "labels", "mask")}
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        on_devices = figures(plain, sharded[1], "cxcywh")
    with jax.set_mesh(plain["boxes"].sharding.mesh):
        assert figures(plain, sharded[1], "cxcywh") == on_devices
    assert_close(
        on_devices, figures([{k: x[k] for k in ("boxes", "labels")} for x in truth], found)
    )
    tables = ([np.column_stack(list(each.values())) for each in x] for x in (truth, found))
    assert_close(figures(*tables), wanted)


def test_cases_that_other_libraries_got_wrong():
    one, exact = {"boxes": [BOX], "labels": [0]}, {"boxes": [BOX], "scores": [1], "labels": [0]}
    assert_close(figures([one, one], [exact, NOTHING])[0], 0.504950, 1e-5)
    truth = {"boxes": [BOX, [50, 50, 100, 100]], "labels": [0, 0], "iscrowd": [0, 1]}
    boxes = [BOX, [60, 60, 10, 10], [80, 80, 10, 10]]
    assert (
        figures([truth], [{"boxes": boxes, "scores": [0.7, 0.8, 0.9], "labels": [0] * 3}])[0] == 1
    )


def test_ties_never_flatter():
    truth, far = [[[*BOX, 0]]] * 2, [50, 50, 10, 10, 1, 0]
    first, last = (
        figures(truth, [boxes] * 2) for boxes in ([[*BOX, 1, 0], far], [far, [*BOX, 1, 0]])
    )
    assert_close(first, last)
    assert (first[0], first[6], first[7]) == (0.5, 0, 1)
    assert figures(truth, [[far, [*BOX, 1 + 1e-12, 0]]] * 2)[0] == 1


@given(seed=st.integers(0, 2**32 - 1), classes=st.integers(1, 8))
def test_the_host_and_a_device_match_boxes_alike(seed, classes):
    """The boxes lie on a coarse grid, so scores and overlaps tie, and detections have a choice."""
    rng = np.random.default_rng(seed)

    def table(count, *columns):
        boxes = rng.integers([0, 0, 3, 3], [2, 2, 7, 7], (3, count, 4)) * 8
        others = (rng.choice(each, (3, count)) for each in columns)
        return np.dstack([boxes, *others]).astype("f4")

    labels = range(-1, classes)
    batch = table(8, labels, [0, 0, 0, 1]), table(32, [-1, -0.0, 0, 0.5], labels)
    on_host, on_device = (figures(*x, max_detections=11) for x in (batch, jax.device_put(batch)))
    assert_close(on_host, on_device, 1e-12)


def test_one_crowded_picture_among_others(rng):
    truth, found = scenes(rng, 3, classes=1, detections=600)
    wanted = twelve_figures(*as_coco(truth, found))
    assert_close(figures(truth, found), wanted, 1e-9)
    on_device = {key: jax.device_put(np.stack([x[key] for x in found])) for key in found[0]}
    assert_close(figures(truth, on_device), wanted, 1e-9)


def test_bad_input_is_named_and_nothing_is_lost():
    metric = metrix.DetectionAP(box_format="xyxy", num_classes=2)
    truth, found = {"boxes": [BOX], "labels": [1]}, {"boxes": [BOX], "scores": [1], "labels": [1]}
    metric.update([truth, truth], [found, found | {"boxes": [[20, 20, 10, 10]]}])
    for labels, preds, message in [
        ([truth], [found, found], "for 1 pictures, and detections for 2"),
        ([truth], [truth], "no 'scores'"),
        (truth, found, "a list with an entry for each picture"),
        ([truth | {"labels": [1, 1]}], [found], r"'labels' must have the shape \(1,\)"),
        ([np.zeros((5000, 5))], [found], "the limit is 4,096"),
    ]:
        with pytest.raises(ValueError, match=message):
            metric.update(labels, preds)
    with pytest.raises(metrix.InvalidInputError, match=r"detection of a negative.*box_format"):
        metric.get()
    metric.on_invalid = "skip"
    assert metric.result()["detection/ap_by_class/1"] == 1


def test_a_pandas_column_of_pictures(rng):
    truth, found = scenes(rng, 2)
    metric, column = metrix.DetectionAP(box_format="xywh"), pd.Series(truth, index=[7, 3])
    assert_close(metrix.evaluate(metric, column, found), metrix.evaluate(metric, truth, found))


@pytest.mark.parametrize(
    "change",
    [lambda x: 1e-60 * x, lambda x: -(1e50 / x), lambda x: 0.1 + np.round(x * 4e3) * 2.0**-56],
)
def test_scores_keep_all_their_digits(rng, change):
    truth, found = scenes(rng, 8)
    ranks = iter(rng.permutation(4000)[:3000] + 1)
    for each in found:
        each["scores"] = change(np.array([next(ranks) for _ in each["scores"]]) / 4e3)
    assert_close(figures(truth, found), twelve_figures(*as_coco(truth, found)), 1e-9)
