"""Reads a list of pictures and their labels.

The first line that names a picture fixes the separator and the columns. Lines before it are a title
or a header, and every line after it must be a row: a row is read or refused, never passed over.
"""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from metrix._cli.messages import InputError, first_few, note
from metrix._cli.pictures import is_picture
from metrix._cli.text import read_lines, split_fields

_SEPARATORS = "\t;,| "
_LABEL_HEADING = re.compile(r"(label|class|target|category|y)(s|es)?([ _-]?(id|idx|index))?", re.I)
_ROW_HEADING = re.compile(r"index|row|unnamed: 0", re.I)
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class Row(NamedTuple):
    line: int
    picture: str
    label: str


class _Columns(NamedTuple):
    separator: str
    width: int
    picture: int
    label: int
    # Without a header, the label is the one other column in use, so the rest must stay empty.
    is_guessed: bool = False


def read_label_list(path: Path) -> list[Row]:
    lines = read_lines(path)
    start = next((i for i, (_, line) in enumerate(lines) if _separator(line)), None)
    if start is None:
        raise InputError(f"{path}: no line has a picture's file name and a label, as in 'a.jpg,3'")
    preamble = [line.strip() for _, line in lines[:start]]
    columns = _find_columns(path, *lines[start], header=preamble[-1] if preamble else "")
    rows, titles = [], []
    for index, (number, line) in enumerate(lines):
        if _is_comment(line):
            continue
        fields = _fields(line, columns)
        fits = _fits(fields, columns)
        if index < start:
            looks_like_a_row = fits and _NUMBER.fullmatch(fields[columns.label])
            if not looks_like_a_row and not _names_a_file(line):
                if not any(map(_LABEL_HEADING.fullmatch, fields)):
                    titles.append(repr(line.strip()[:40]))
                continue
        elif line.strip() in preamble:  # Lists that were joined repeat their header.
            continue
        if not (fits and is_picture(fields[columns.picture]) and fields[columns.label]):
            raise InputError(
                f"{path}, line {number}: expected a picture's file name and a label, as on line "
                f"{lines[start][0]}, but found {line.strip()[:80]!r}"
            )
        label = unicodedata.normalize("NFKC", fields[columns.label])
        rows.append(Row(number, fields[columns.picture], label))
    if titles:
        note(f"{path}: taken as a title or a header: {first_few(titles)}")
    return rows


def _is_comment(line: str) -> bool:
    # "#1.jpg" may be a file's name, so a comment needs a space or must name no picture.
    line = line.strip()
    return line.startswith("#") and (line[1:2].isspace() or not _names_a_file(line))


def _names_a_file(line: str) -> bool:
    """Whether a word is a picture's name, or the line starts with what a typo made of one."""
    words = re.split(r"""[\s,;|"']+""", line.strip(" \"'"))
    return any(map(is_picture, words)) or bool(re.search(r"\w\.[A-Za-z]{2,4}$", words[0]))


def _separator(line: str) -> str | None:
    """The separator that sets a picture's name apart from the rest, if the line is a row."""
    if not _is_comment(line):
        for separator in _SEPARATORS:
            fields = [field for field in split_fields(line, separator) if field]
            if len(fields) > 1 and any(map(is_picture, fields)):
                return separator
    return None


def _find_columns(path: Path, number: int, line: str, *, header: str) -> _Columns:
    separator = _separator(line) or " "
    fields = split_fields(line, separator)
    headings = split_fields(header.removeprefix("#"), separator) if header else []
    picture = next(i for i, field in enumerate(fields) if is_picture(field))
    others = [i for i, field in enumerate(fields) if field and i != picture]
    named = [i for i, text in enumerate(headings) if _LABEL_HEADING.fullmatch(text)]
    if len(named) == 1 and named != [picture] and len(headings) == len(fields):
        return _Columns(separator, max(_filled(headings), _filled(fields)), picture, named[0])
    if path.suffix.lower() == ".lst" and (picture, _filled(fields)) == (2, 3):
        return _Columns(separator, 3, 2, 1)  # MXNet's im2rec writes index, label, file.
    if len(others) == 1:
        if len(headings) == len(fields) and _ROW_HEADING.fullmatch(heading := headings[others[0]]):
            raise InputError(
                f"{path}: the only column beside the file names is headed {heading!r}, which is no "
                "label; add a column of labels, or head this one 'label'"
            )
        return _Columns(separator, _filled(fields), picture, others[0], is_guessed=True)
    if separator == " " and picture == len(fields) - 2:
        return _Columns(separator, 2, 0, 1)  # A name with spaces in it.
    raise InputError(
        f"{path}, line {number}: can't tell which of {len(fields)} columns is the label; "
        "add a header that calls exactly one of them 'label'"
    )


def _fits(fields: list[str], columns: _Columns) -> bool:
    used = (columns.picture, columns.label) if columns.is_guessed else range(columns.width)
    strays = (field for index, field in enumerate(fields) if index not in used)
    return len(fields) >= columns.width and not any(strays)


def _filled(fields: list[str]) -> int:
    return max(i for i, field in enumerate(fields) if field) + 1


def _fields(line: str, columns: _Columns) -> list[str]:
    fields = split_fields(line, columns.separator)
    if columns.separator == " " and columns.width == 2 and len(fields) > 2:
        return line.strip().rsplit(None, 1) if columns.picture == 0 else line.strip().split(None, 1)
    if columns.label < len(fields):  # Columns after the two that matter may be left out.
        fields += [""] * (columns.width - len(fields))
    return fields
