import math
from unittest import mock

from metrix._engine import numpy_route


def forced(route):
    """Within this, host batches of built-in metrics all go to "numpy", or all to "xla"."""
    return mock.patch.object(numpy_route, "BUDGET", {"numpy": math.inf, "xla": 0}[route])
