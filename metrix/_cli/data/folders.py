"""Finds a folder's pictures and their labels."""

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from metrix._cli.data.classes import class_ids
from metrix._cli.data.label_list import LabelRow, read_label_list
from metrix._cli.data.pictures import is_picture
from metrix._cli.data.text import folded
from metrix._cli.output import InputError, note
from metrix._util.text import listing

_SYSTEM_FILES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


class PictureFiles(NamedTuple):
    """Where labels were names, `named_classes` is how many classes the model must have."""

    paths: list[Path]
    labels: list[int] | None
    named_classes: int | None = None


def find_pictures(
    folder: Path, label_list: Path | None = None, class_names: Path | None = None
) -> PictureFiles:
    """Labels come from the list, or else from sub-folders. A flat folder has none."""
    files = list(_walk(folder, frozenset()))
    paths = [path for path in files if is_picture(path.name)]
    if label_list is not None:
        return _from_list(folder, paths, label_list, class_names)
    if not paths:
        raise InputError(f"{folder}: holds no pictures")
    nested = [path for path in paths if path.parent != folder]
    used = set(nested or paths)
    if strays := [path.relative_to(folder) for path in files if path not in used]:
        kind = "pictures in a class's sub-folder" if nested else "pictures"
        note(f"{folder}: left out what are not {kind} ({len(strays)}): {listing(strays)}")
    if not nested:
        return PictureFiles(paths, None)
    names = [path.relative_to(folder).parts[0] for path in nested]
    ids, named = class_ids({name: str(folder / name) for name in names}, folder, class_names)
    empty = [entry for entry in _entries(folder) if entry.is_dir() and entry.name not in ids]
    if empty and named and class_names is None:
        raise InputError(
            f"{empty[0]}: holds no pictures, so it may or may not be a class; "
            "remove it, or list the classes in --class-names"
        )
    return PictureFiles(nested, [ids[name] for name in names], named)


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


def _key(name: str) -> str:
    """Equal for spellings of one picture's name. A spreadsheet turns the id 007 into 7 or 7.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", folded(name))


def _from_list(
    folder: Path, present: list[Path], label_list: Path, class_names: Path | None
) -> PictureFiles:
    # A list may leave out a picture's extension and the folders above it.
    by_name = collections.defaultdict(list)
    for path in present:
        parts = path.relative_to(folder).parts
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            for spelling in (name, name.rpartition(".")[0]):
                by_name[_key(spelling)].append(path)

    def matches(name: str) -> list[Path]:
        relative = Path(name.replace("\\", "/"))
        found = by_name.get(_key(relative.as_posix()), [])
        # A whole path counts first, and may lead out of the folder. Unlike `Path.is_file`, this
        # test takes a name that is too long for a file.
        if len(found) != 1 and os.path.isfile(folder / relative):  # noqa: PTH113
            return [folder / relative]
        return [path for path in found if path.parent == folder / relative.parent] or found

    rows = read_label_list(label_list, matches)
    places = {row.label: f"{label_list}, line {row.line}" for row in reversed(rows)}
    ids, named = class_ids(places, label_list, class_names)
    paths = []
    first_rows: dict[Path, LabelRow] = {}
    for row in rows:
        where, found = f"{label_list}, line {row.line}", matches(row.picture)
        if not found:
            raise InputError(f"{where}: there is no picture {row.picture!r} in {folder}")
        if len(found) > 1:
            raise InputError(
                f"{where}: {row.picture!r} may be any of {listing(found)}; list whole file "
                "names, or give --data a folder that holds only one of them"
            )
        first = first_rows.setdefault(found[0], row)
        if ids[first.label] != ids[row.label]:
            raise InputError(f"{where}: {row.picture!r} has another label on line {first.line}")
        paths += found
    if unlisted := [path.relative_to(folder) for path in present if path not in first_rows]:
        note(f"{label_list}: doesn't list {len(unlisted)} of the pictures: {listing(unlisted)}")
    return PictureFiles(paths, [ids[row.label] for row in rows], named)
