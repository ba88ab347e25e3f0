"""Plain-text tables of layers."""

from collections.abc import Sequence

from metrix._scoring._format import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align columns. Names come from files, so what a terminal would act on is escaped."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
