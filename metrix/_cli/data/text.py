"""Reads the lines of a text file, however an editor or a spreadsheet saved it."""

import csv
import math
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from metrix._cli.output import InputError

MAX_TEXT_BYTES = 256 * 2**20

_BLANK = re.compile(r'[\s,;|"]*|```\w*\s*')
# In order of preference. A list of file names is too unlike prose for statistics to choose.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The number and text of each line that holds more than separators or a code fence."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a list")
    _, text = decoded(data, path)
    lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    return [(number, line) for number, line in lines if not _BLANK.fullmatch(line)]


def decoded(data: bytes, path: Path) -> tuple[str, str]:
    """The encoding of a file's bytes, and their text."""
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if best is None or "\0" in str(best):
        raise InputError(f"{path}: not text in a known encoding; save it as UTF-8 text or CSV")
    # Files that were joined have byte-order marks inside, and DOS tools end theirs with Ctrl-Z.
    return best.encoding, str(best).replace("\ufeff", "").removesuffix("\x1a")


def split_fields(line: str, separator: str) -> list[str]:
    """The line's fields, unquoted and trimmed. A space stands for any run of white space."""
    if separator == " ":
        line = re.sub(r"\s", " ", line.strip())
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        fields = [line]
    return [re.sub(r"^'(.*)'$", r"\1", field.strip()) for field in fields]


def folded(name: str) -> str:
    """A key that is equal for names that differ only in letter case or in Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()
