"""Finds a folder's pictures and their classes."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from metrix._cli.label_list import Row, read_label_list
from metrix._cli.messages import InputError, first_few, note
from metrix._cli.pictures import is_picture

_SYSTEM_FILES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_NUMBER = re.compile(r"\+?[0-9]+([.,][0-9]*)?(e[-+]?[0-9]+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
_NOT_A_NAME = re.compile(r"[\W\d_]*|[-+.\d]+e[-+]?\d+|#?n/?a|nan|null|#[\w/]+[!?]", re.IGNORECASE)


class Pictures(NamedTuple):
    paths: list[Path]
    labels: list[int] | None
    named_classes: int | None = None  # How many, if they were numbered by sorting their names.


def find_pictures(folder: Path, label_list: Path | None = None) -> Pictures:
    """Labels come from the list, or else from sub-folders. A flat folder has none."""
    files = list(_walk(folder, frozenset()))
    paths = [path for path in files if is_picture(path.name)]
    if label_list is not None:
        return _from_list(folder, paths, label_list)
    if not paths:
        raise InputError(f"{folder}: holds no pictures")
    nested = [path for path in paths if path.parent != folder]
    used = set(nested or paths)
    if strays := [path.relative_to(folder) for path in files if path not in used]:
        kind = "pictures in a class's sub-folder" if nested else "pictures"
        note(f"{folder}: left out what are not {kind} ({len(strays)}): {first_few(strays)}")
    if not nested:
        return Pictures(paths, None)
    names = [path.relative_to(folder).parts[0] for path in nested]
    ids, named = _class_ids({name: str(folder / name) for name in names}, folder)
    empty = [entry for entry in _entries(folder) if entry.is_dir() and entry.name not in ids]
    if empty and named:
        raise InputError(
            f"{empty[0]}: holds no pictures, so it may or may not be a class; "
            "remove it, or give class ids with --labels"
        )
    return Pictures(nested, [ids[name] for name in names], named)


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
    )


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder}: links back to a folder that holds it")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry, above | {real})
        else:
            yield entry


def _from_list(folder: Path, present: list[Path], label_list: Path) -> Pictures:
    rows = read_label_list(label_list)
    by_spelling = collections.defaultdict(list)
    for path in present:
        by_spelling[_spelling(str(path))].append(path)
    places = {row.label: f"{label_list}, line {row.line}" for row in reversed(rows)}
    ids, named = _class_ids(places, label_list)
    paths = []
    first_rows: dict[Path, Row] = {}
    for row in rows:
        where, path = f"{label_list}, line {row.line}", folder / row.picture.replace("\\", "/")
        if len(matches := by_spelling[_spelling(str(path))]) == 1:
            path = matches[0]
        elif not _is_file(path):
            raise InputError(f"{where}: there is no picture {row.picture!r} in {folder}")
        first = first_rows.setdefault(path, row)
        if ids[first.label] != ids[row.label]:
            raise InputError(f"{where}: {row.picture!r} has another label on line {first.line}")
        paths.append(path)
    if unlisted := [path.relative_to(folder) for path in present if path not in first_rows]:
        note(f"{label_list}: doesn't list {len(unlisted)} of the pictures: {first_few(unlisted)}")
    return Pictures(paths, [ids[row.label] for row in rows], named)


def _spelling(name: str) -> str:
    """Equal for names that Windows or macOS, where the list may have been made, take as equal."""
    return unicodedata.normalize("NFKC", name).casefold()


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # The name is too long to be a file's.
        return False


def _class_ids(places: Mapping[str, str], source: Path) -> tuple[dict[str, int], int | None]:
    """Whole numbers are class ids; names are sorted. `places` says where each label was seen."""
    numbers = {text: float(text.replace(",", ".")) for text in places if _NUMBER.fullmatch(text)}
    ids = {text: int(n) for text, n in numbers.items() if n.is_integer() and n < 2**31}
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
        other = seen.setdefault(_spelling(text).rstrip("."), text)
        if other != text and not source.is_dir():
            raise InputError(f"{where}: {text!r} is also written {other!r}; keep to one spelling")
    if ids:
        return ids, None
    ids = {name: index for index, name in enumerate(sorted(places))}
    note(f"{source}: classes in sorted order: {first_few(f'{i} {n}' for n, i in ids.items())}")
    return ids, len(ids)
