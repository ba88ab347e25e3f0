"""Reads the layers to ignore, from a flag or from a file."""

import re
from collections.abc import Collection
from pathlib import Path

from metrix._cli.data.text import read_lines, split_fields

_HEADING = re.compile(r"#?\s*((ignored?|layers?|nodes?|names?)[\s_:-]*)+", re.IGNORECASE)
_FIELD = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,;\t]+))""")


def split_layers(text: str, layers: Collection[str]) -> list[str]:
    """The names or patterns in `text`. A layer's own name is never split, whatever it holds."""
    if text.strip() in layers:
        return [text.strip()]
    items = []
    for double, single, bare in _FIELD.findall(text):
        items += [double, single, *([bare] if bare.strip() in layers else bare.split())]
    return [item.strip() for item in items if item.strip()]


def read_layer_list(path: Path, layers: Collection[str]) -> list[tuple[int, str]]:
    """Each name or pattern with its line number, less a title, a header and `#` comments."""
    lines = [(number, _uncommented(line, layers)) for number, line in read_lines(path)]
    for index, (_, line) in enumerate(lines):
        if any(item in layers or "*" in item for item in split_layers(line, layers)):
            break
        separator = next((each for each in "\t;|" if each in line), ",")
        headings = split_fields(line, separator)
        if named := [i for i, text in enumerate(headings) if _HEADING.fullmatch(text)]:
            lines = lines[index + 1 :]
            if sum(map(bool, headings)) > 1:
                lines = [(n, _cell(row, separator, named[0], len(headings))) for n, row in lines]
            break
    return [(number, item) for number, line in lines for item in split_layers(line, layers)]


def _uncommented(line: str, layers: Collection[str]) -> str:
    return line if line.strip() in layers else re.sub(r"(^|\s)#.*|^sep=.$", "", line)


def _cell(line: str, separator: str, column: int, columns: int) -> str:
    """The line's entry in a table's column, or the whole line if it doesn't fit the table."""
    fields = split_fields(line, separator)
    return fields[column] if column < len(fields) <= columns and fields[column] else line
