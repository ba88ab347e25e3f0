"""Numbers and names, as they are shown to a reader."""

import math
from typing import Any

import numpy as np


def number(value: Any, sign: str = "", scale: float = math.nan) -> str:
    if np.ndim(value):
        return " ".join(np.array2string(np.asarray(value), precision=4, threshold=12).split())
    if not math.isfinite(value):
        return str(value)
    scale = scale if math.isfinite(scale) else abs(value)
    return format(value, sign + (".4f" if scale == 0 or 1e-3 <= scale < 1e6 else ".2e"))


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
