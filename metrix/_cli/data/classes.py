"""Turns the labels of pictures, which are numbers or names, into class ids."""

import collections
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from metrix._cli.data.text import folded, read_lines
from metrix._cli.output import InputError, note
from metrix._util.text import listing

_NUMBER = re.compile(r"\+?[0-9]+([.,][0-9]*)?(e[-+]?[0-9]+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
_NOT_A_NAME = re.compile(r"[\W\d_]*|[-+.\d]+e[-+]?\d+|#?n/?a|nan|null|#[\w/]+[!?]", re.IGNORECASE)
_HEADING = re.compile(r"((class|label|category|name|synset|wnid|id|index)(e?s)?[ _-]?)+", re.I)
# Fields end at punctuation, and after a first word with a digit in it, as in "n01440764 tench".
_FIELD = re.compile(r"^[^\s,;|:]*\d[^\s,;|:]*|[^\t,;|:]+")


class ClassIds(NamedTuple):
    """Each label's id. Where labels were names, `named` is how many classes the model needs."""

    ids: dict[str, int]
    named: int | None


def class_ids(places: Mapping[str, str], source: Path, class_names: Path | None) -> ClassIds:
    """Look the labels up in `class_names`. Without it, numbers are ids and names are sorted.

    `places` maps each label to the line or the folder where it was seen, for error messages.
    """
    numbers = {text: float(text.replace(",", ".")) for text in places if _NUMBER.fullmatch(text)}
    ids = {text: int(n) for text, n in numbers.items() if n.is_integer() and n < 2**31}
    if class_names is not None:
        named, count = _read_class_names(class_names, places)
        if len(ids) < len(places) or any(named.values()):
            return ClassIds({x: _only(x, named[x], places[x], class_names) for x in places}, count)
    seen: dict[str, str] = {}
    for text, where in places.items():
        if _THOUSANDS.fullmatch(text):
            raise InputError(f"{where}: {text!r} may be in thousands; write the class id in digits")
        if text in ids:
            continue
        if text in numbers or _NOT_A_NAME.fullmatch(text):
            raise InputError(f"{where}: {text!r} is neither a class id (0, 1, 2...) nor a name")
        if ids:
            raise InputError(f"{where}: {text!r} is a name, but other classes are given by number")
        other = seen.setdefault(folded(text).rstrip("."), text)
        if other != text and not source.is_dir():
            raise InputError(f"{where}: {text!r} is also written {other!r}; keep to one spelling")
    if ids:
        return ClassIds(ids, None)
    ids = {name: index for index, name in enumerate(sorted(places))}
    note(f"{source}: classes in sorted order, numbered from 0: {listing(ids)}")
    return ClassIds(ids, len(ids))


def _only(label: str, ids: set[int], where: str, path: Path) -> int:
    if not ids:
        raise InputError(f"{where}: {label!r} is not in {path}, which must name every class")
    if len(ids) > 1:
        raise InputError(
            f"{where}: {label!r} is each of classes {listing(sorted(ids))} in {path}; "
            "give them different names"
        )
    return min(ids)


def _read_class_names(path: Path, labels: Collection[str]) -> tuple[dict[str, set[int]], int]:
    """The classes that each label may stand for, and the number of classes."""
    lines = [line.strip() for _, line in read_lines(path)]
    if path.suffix.lower() == ".json":
        lines = _json_lines(path, "\n".join(lines))
    lines = [line for line in lines if line in labels or not line.startswith("#")]
    if len(lines) == 1:
        lines = _fields(lines[0])
    rows = [[line] if line in labels else _fields(line) for line in lines]
    for index, row in enumerate(rows):  # A header ends whatever title stands above it.
        if any(field in labels for field in row):
            break
        if any(map(_HEADING.fullmatch, row)) and not any(map(str.isdecimal, row)):
            rows = rows[index + 1 :]
            break
    ids = list(range(len(rows)))
    for column in (0, -1):  # The file may number its classes itself, from 0 or from 1.
        numbers = [int(row[column]) for row in rows if len(row) > 1 and row[column].isdecimal()]
        if sorted(numbers) in (ids, [each + 1 for each in ids]):
            ids, rows = numbers, [row[1:] if column == 0 else row[:-1] for row in rows]
            break
    # A line's first name counts before its synonyms, and an exact spelling before a similar one.
    found: dict[tuple[int, str], set[int]] = collections.defaultdict(set)
    for class_id, row in zip(ids, rows, strict=True):
        for position, name in enumerate(row):
            found[min(position, 1), name].add(class_id)
            found[2, _plain(name)].add(class_id)
        found[2, _plain(" ".join(row))].add(class_id)
    named = {x: found[0, x] or found[1, x] or found[2, _plain(x)] for x in labels}
    return named, max(ids, default=-1) + 1


def _fields(line: str) -> list[str]:
    fields = (field.strip().strip("\"'[]{} ") for field in _FIELD.findall(line))
    return [field for field in fields if field]


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_,]+", folded(name)))


def _json_lines(path: Path, text: str) -> list[str]:
    """A line for each entry of a JSON list or object, or of a configuration's `id2label`."""
    try:
        content = json.loads(text)
        content = content.get("id2label", content) if isinstance(content, dict) else content
        entries = content.items() if isinstance(content, dict) else enumerate(content)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: not a JSON list or object of class names ({error})") from None
    return [f"{key}\t{value}" for key, value in entries]
