"""Matches the names and layers that users bring to a model's own."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

from metrix._models import Layer
from metrix._util.messages import Message, Wording


class OtherModelError(ValueError):
    """Statistics or a plan were made for a model with other layers or other weights."""


def listing(names: Sequence[str], most: int = 5) -> str:
    """The first few names, quoted, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def suggestion(wanted: str, names: Sequence[str]) -> str:
    """The end of a message about a name that is not among `names`."""
    part = wanted.strip("*").lower()
    near = difflib.get_close_matches(wanted, names)
    near += [name for name in names if part in name.lower() and name not in near]
    return f"did you mean {listing(near)}?" if near else f"there are {listing(names)}"


def select(layers: Sequence[Layer], patterns: str | Iterable[str]) -> dict[str, str]:
    """Each layer that a name, a type or a glob picks out, with the first pattern that does."""
    names = [layer.name for layer in layers]
    chosen: dict[str, str] = {}
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"ignore takes layer names, globs, 'linear' or 'conv', as strings; got {pattern!r}"
            )
        found = (
            [name for name in names if name == pattern]
            or [layer.name for layer in layers if layer.kind == pattern]
            or [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        )
        if not found:
            kinds = sorted({layer.kind for layer in layers} - set(names))
            fault = f"{pattern!r} matches no layer; {suggestion(pattern, names + kinds)}"
            raise ValueError(Message(Wording("ignore="), fault))
        chosen = dict.fromkeys(found, pattern) | chosen
    return chosen


def difference(recorded: Sequence[Layer], actual: Sequence[Layer]) -> str | None:
    """How a model's layers differ from those on record; None if they don't."""
    before, now = ({layer.name: layer for layer in layers} for layers in (recorded, actual))
    if gone := [name for name in before if name not in now]:
        has = f" (it has {listing(list(now))})" if now else ""
        return f"this one lacks {listing(gone)}{has}"
    if new := [name for name in now if name not in before]:
        return f"this one also has {listing(new)}"
    if changed := [name for name in now if not now[name].matches(before[name])]:
        return f"this one has other weights in {listing(changed)}"
    return None
