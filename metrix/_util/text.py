"""Plain text for a terminal or a log."""

import math
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from metrix._util.typing import Value


def printable(text: object) -> str:
    """`text` with line breaks, terminal codes and lone surrogates spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def listing(items: Collection[object], most: int = 5) -> str:
    """The first few items for a message, with strings in quotes."""
    shown = [repr(item) if isinstance(item, str) else str(item) for item in islice(items, most)]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(shown) + more


def table(rows: Sequence[Sequence[str]], *, of_numbers: bool = False) -> str:
    """The rows in aligned columns. With `of_numbers`, all but the first are aligned on the right.

    Cells are made printable, because names come from users' files.
    """
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'>' if at and of_numbers else '<'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in cells)


def number(value: Value, sign: str = "", scale: float = math.nan) -> str:
    """A value to four decimals, or with an exponent if it, or `scale`, is very large or small."""
    if np.ndim(value):
        return " ".join(np.array2string(np.asarray(value), precision=4, threshold=12).split())
    if not math.isfinite(value := float(value)):
        return str(value)
    scale = scale if math.isfinite(scale) else abs(value)
    return format(value, sign + (".4f" if 0 in (scale, value) or 1e-3 <= scale < 1e6 else ".2e"))


def interval(ends: Sequence[Value], sign: str = "", scale: float = math.nan) -> str:
    """Both ends as `number` gives them. Too few examples give none."""
    if np.isnan(np.asarray(ends)).all():
        return "none"
    return "[{}, {}]".format(*(number(end, sign, scale) for end in ends))


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
