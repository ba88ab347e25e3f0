"""Holds any metric to the rules that the built-in ones keep. It needs the `testing` extra."""

from metrix._util.extras import require as _require

_require("hypothesis", extra="testing")

from metrix.testing._check import check_metric  # noqa: E402
from metrix.testing._strategies import (  # noqa: E402
    batches_for,
    class_batches,
    masks,
    regression_batches,
    splits,
    value_batches,
    weights,
)

__all__ = [
    "batches_for",
    "check_metric",
    "class_batches",
    "masks",
    "regression_batches",
    "splits",
    "value_batches",
    "weights",
]
