"""Plain text for a terminal or a log."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` with line breaks, terminal codes and lone surrogates spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align columns. Names come from files, so what a terminal would act on is escaped."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
