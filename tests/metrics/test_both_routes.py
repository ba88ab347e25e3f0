"""NumPy and XLA give the same values, for every metric."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metrix
from metrix.testing import batches_for, masks, weights
from tests import routes
from tests.metrics.catalogue import EVERY, GROUPS

WITH_USERS_CODE = {"from_function", "custom", "composite"}
BUILT_IN = [names for names in GROUPS if names not in WITH_USERS_CODE]
VARIANTS = {
    "logits": lambda: metrix.AUROC(num_classes=3, from_logits=True, resolution=2),
    "confidence": lambda: metrix.CalibrationError(from_logits=True),
    "soft logits": lambda: metrix.CrossEntropy(from_logits=True, soft_labels=True),
    "grouped ranking": lambda: metrix.PerGroup(metrix.AveragePrecision(resolution=2), 3),
    "grouped spread": lambda: metrix.PerGroup(
        ["std", "max", metrix.Quantile(q=0.5, exact=True)], 3
    ),
    "own ids": lambda: metrix.Recall(class_names=[2, 0, 1], average=None),
}
# The tests of pictures and of numbers have those options already.
ONE_OF_EACH_FAMILY = [
    *("cross-entropy + brier score", "pcc", "auroc", "frechet", "detection", "bootstrap", "wer"),
    "ndcg + mrr + map + precision at k + recall at k + hit rate",
]
# Each type takes a compilation, so a plain run gives each metric one of them.
TYPES = ["float32", "float64"]


def spoiled(x, data, bad_values):
    if x is None or x.dtype.kind not in "if" or not data.draw(st.booleans()):
        return x
    x = x.copy()
    x.flat[data.draw(st.integers(0, x.size - 1))] = data.draw(st.sampled_from(bad_values))
    return x


def outcome(metric, parts):
    metric = metric.clone()
    for route, batch in parts:
        with routes.forced(route):
            metric.update(*batch)
            metric.reset_local()
    try:
        return dict(metric.get_global_name_value()), metric.invalid_counts()
    except metrix.InvalidInputError as error:
        return {}, str(error)


@pytest.mark.parametrize("names", ONE_OF_EACH_FAMILY)
def test_the_route_never_matters_with_the_options_that_users_get(names, compilations):
    check_routes(names, compilations)


@pytest.mark.usefixtures("quick_compiles")  # It lasts to the end of the file.
@pytest.mark.parametrize(
    "names", [n for n in (*BUILT_IN, *VARIANTS) if n not in ONE_OF_EACH_FAMILY]
)
def test_the_route_never_matters(names, compilations):
    check_routes(names, compilations)


def check_routes(names, compilations):
    metric = metrix.create([(EVERY | VARIANTS)[name]() for name in names.split(" + ")])
    for member in metric.metrics:
        leaves = getattr(member, "metrics", [member])
        for leaf in leaves:
            leaf.on_invalid = "skip"
    types = TYPES if "METRIX_EXAMPLES" in os.environ else [TYPES[len(names) % 2]]

    @settings(phases=["generate"])
    @given(batches_for(metric), st.sampled_from(types), st.data())
    def check(batch, dtype, data):
        labels, preds = (
            x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in batch
        )
        rows = len(preds)
        labels = spoiled(labels, data, [-1, 99])
        preds = spoiled(
            preds, data, [np.nan, np.inf, -np.inf, -2] if preds.dtype.kind == "f" else [-1]
        )
        weight = spoiled(data.draw(weights(rows)).astype("f4"), data, [0, -1, np.nan])
        group = np.arange(rows) % 4 if "group" in names else None
        batch = labels, preds, data.draw(masks(rows)), weight, group

        before = len(compilations)
        wanted, bad_rows = outcome(metric, [("numpy", batch)] * 2)
        assert len(compilations) == before
        for first in ("xla", "numpy"):
            found, also_bad = outcome(metric, [(first, batch), ("xla", batch)])
            assert (also_bad, found.keys()) == (bad_rows, wanted.keys())
            for name, value in wanted.items():
                np.testing.assert_allclose(found[name], value, 1e-6, 1e-6, err_msg=name)

    check()
