"""Reads a list of pictures and their labels.

The first line that names a picture fixes the separator and the columns. Lines before it are a title
or a header. Every line after it must be a row, which is either read or refused, and never skipped.
"""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from metrix._cli.data.pictures import is_picture
from metrix._cli.data.text import read_lines, split_fields
from metrix._cli.output import InputError, note
from metrix._util.text import listing

NameTest: TypeAlias = Callable[[str], object]

_SEPARATORS = "\t;,| "
_LABEL_HEADING = re.compile(
    r"(label|class|target|category|y)(s|es)?([ _-]?(id|idx|index))?|PredictionString", re.I
)
_PICTURE_HEADING = re.compile(r"(image|img|picture|photo|file)?[ _-]?(id|name)?", re.I)
_ROW_HEADING = re.compile(r"index|row|unnamed: 0", re.I)
_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?")
# A class and the four coordinates of its bounding box, once for each object of that class.
_BOXES = re.compile(r"(\S+)(\s+[-+.\d]+){4}(\s+\1(\s+[-+.\d]+){4})*")


class LabelRow(NamedTuple):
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


def read_label_list(path: Path, is_id: NameTest = lambda _: False) -> list[LabelRow]:
    """The list's rows. If it holds no file names, `is_id` tells the fields that name a picture."""
    lines = read_lines(path)
    texts = [line for _, line in lines]
    by_id = not any(_separator(line, is_picture) for line in texts)
    is_name = is_id if by_id else is_picture
    # A number in a title may happen to be an id, so with ids the last row sets the separator.
    separators = (_separator(line, is_name) for line in (texts[::-1] if by_id else texts))
    if (separator := next(filter(None, separators), None)) is None:
        raise InputError(
            f"{path}: no line has a picture's file name and a label, as in 'a.jpg,3'. A name "
            "without its extension must be that of a picture in --data"
        )
    start = next(i for i, line in enumerate(texts) if _separator(line, is_name) == separator)
    preamble = [line.strip() for line in texts[:start]]
    headings = split_fields(preamble[-1].removeprefix("#"), separator) if preamble else []
    first = split_fields(texts[start], separator)
    candidates = [i for i, field in enumerate(first) if is_name(field)]
    if by_id:
        table = [split_fields(line, separator) for line in texts[start:] if not _is_comment(line)]
        candidates = _id_columns(path, candidates, table, headings, is_id)
    columns = _find_columns(path, lines[start][0], first, headings, separator, candidates[0])

    rows, titles, is_below_header = [], [], False
    for index, (number, line) in enumerate(lines):
        if _is_comment(line):
            continue
        fields = _fields(line, columns)
        fits = _fits(fields, columns)
        if index < start:
            looks_like_a_row = fits and (
                _NUMBER.fullmatch(fields[columns.label])
                or (by_id and (is_below_header or re.search(r"\d", fields[columns.picture])))
            )
            if not looks_like_a_row and not _names_a_file(line):
                is_below_header = any(map(_LABEL_HEADING.fullmatch, fields))
                if not is_below_header:
                    titles.append(line.strip()[:40])
                continue
        elif line.strip() in preamble:  # Lists that were joined repeat their header.
            continue
        name, label = (fields[columns.picture], fields[columns.label]) if fits else ("", "")
        if not (label and (name if by_id else is_picture(name))):
            raise InputError(
                f"{path}, line {number}: expected a picture's file name and a label, as on line "
                f"{lines[start][0]}, but found {line.strip()[:80]!r}"
            )
        label = unicodedata.normalize("NFKC", label)
        if (boxes := _BOXES.match(label)) and boxes.end() < len(label):
            raise InputError(f"{path}, line {number}: has boxes of several classes; keep one class")
        rows.append(LabelRow(number, name, boxes[1] if boxes else label))
    if titles:
        note(f"{path}: taken as a title or a header: {listing(titles)}")
    return rows


def _is_comment(line: str) -> bool:
    # "#1.jpg" may be a file's name, so a comment needs a space or must name no picture.
    line = line.strip()
    return line.startswith("#") and (line[1:2].isspace() or not _names_a_file(line))


def _names_a_file(line: str) -> bool:
    """Whether a word is a picture's name, or the line starts with a misspelled one."""
    words = re.split(r"""[\s,;|"']+""", line.strip(" \"'"))
    return any(map(is_picture, words)) or bool(re.search(r"\w\.[A-Za-z]{2,4}$", words[0]))


def _separator(line: str, is_name: NameTest) -> str | None:
    """The separator that sets a picture's name apart from the rest, if the line is a row."""
    if not _is_comment(line):
        for separator in _SEPARATORS:
            fields = [field for field in split_fields(line, separator) if field]
            if len(fields) > 1 and any(map(is_name, fields)):
                return separator
    return None


def _id_columns(
    path: Path, candidates: list[int], table: list[list[str]], headings: list[str], is_id: NameTest
) -> list[int]:
    """The one column of ids. Where pictures are numbered, labels and row numbers look like ids."""
    if len(headings) == len(table[0]):
        named = [i for i, text in enumerate(headings) if text and _PICTURE_HEADING.fullmatch(text)]
        if len(named) == 1:
            return named
        others = (_LABEL_HEADING, _ROW_HEADING, re.compile(""))
        candidates = [i for i in candidates if not any(x.fullmatch(headings[i]) for x in others)]
    if len(candidates) > 1:
        ids = {i: {row[i] for row in table if i < len(row) and is_id(row[i])} for i in candidates}
        candidates = [i for i in candidates if len(ids[i]) == len(table)]
    if len(candidates) != 1:
        raise InputError(
            f"{path}: can't tell which column names the pictures; add a header such as 'id,label'"
        )
    return candidates


def _find_columns(
    path: Path, number: int, fields: list[str], headings: list[str], separator: str, picture: int
) -> _Columns:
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
        return _Columns(separator, 2, 0, 1)  # The file's name has spaces in it.
    words = [i for i in others if not _NUMBER.fullmatch(fields[i])]
    if (len(others), len(words)) == (5, 1):  # The four numbers are the class's bounding box.
        return _Columns(separator, _filled(fields), picture, words[0])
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
