"""Reads the lines of a text file, however an editor or a spreadsheet saved it."""

import codecs
import csv
import re
from pathlib import Path

from metrix._cli.messages import InputError

MAX_TEXT_BYTES = 256 * 2**20

_BLANK = re.compile(r'[\s,;|"]*|```\w*\s*')
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The number and text of each line that holds more than separators or a code fence."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a list")
    # Files that were joined have byte-order marks inside; DOS tools end theirs with Ctrl-Z.
    text = _decoded(data, path).replace("\ufeff", "").removesuffix("\x1a")
    lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    return [(number, line) for number, line in lines if not _BLANK.fullmatch(line)]


def split_fields(line: str, separator: str) -> list[str]:
    """The line's fields, unquoted and trimmed. A space stands for any run of white space."""
    if separator == " ":
        line = re.sub(r"\s", " ", line.strip())
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        fields = [line]
    return [re.sub(r"^'(.*)'$", r"\1", field.strip()) for field in fields]


def _decoded(data: bytes, path: Path) -> str:
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(f"{path}: not text in a known encoding; save it as UTF-8 text or CSV")
