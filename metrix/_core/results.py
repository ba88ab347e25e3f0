"""A metric's values as a logger takes them, and as a person sees them."""

import collections
import html
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from metrix._util.text import printable
from metrix._util.typing import Value

T = TypeVar("T")

# Values by name, or why there are none.
Shown: TypeAlias = Mapping[str, float] | str

_MAX_SHOWN = 8


def flat(
    pairs: Iterable[tuple[str, Value]], entry_names: Callable[[str], Sequence[str] | None]
) -> dict[str, float]:
    """Each number by name. An array's entries are "name/index", or "f1/cat" if they have names."""
    found = []
    for name, value in pairs:
        array = np.asarray(value, np.float64)
        names = entry_names(name) or () if array.ndim == 1 else ()
        for index, number in zip(np.ndindex(array.shape), array.ravel().tolist(), strict=True):
            place = [names[index[0]]] if array.shape == (len(names),) else index
            found.append(("/".join(map(str, (name, *place))), number))
    return dict(distinct(found))


def distinct(pairs: list[tuple[str, T]]) -> list[tuple[str, T]]:
    """The same names and values. Raises `ValueError` if a dict of them would lose one."""
    for name, count in collections.Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(
                f"two values are named {name!r}, where the names of a member and of its classes "
                "or values meet; give one of the members another name"
            )
    return pairs


def quietly(read: Callable[[], Mapping[str, float]]) -> Shown:
    """The values, or why there are none. Showing a metric must work whatever state it is in."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return read()
    except Exception as error:
        return f"reading raises {type(error).__name__}"


def as_text(kind: str, name: object, values: Shown, *, is_faulty: bool) -> str:
    if isinstance(values, str):
        return f"<{kind} {name!r}: {values}>"
    if all(map(math.isnan, values.values())) and not is_faulty:  # It has seen no rows.
        return f"<{kind} {name!r}>"
    shown = [f"{printable(key)}={value:.6g}" for key, value in values.items()]
    rest = f" and {len(shown) - _MAX_SHOWN} more" if len(shown) > _MAX_SHOWN else ""
    return f"<{kind}: {', '.join(shown[:_MAX_SHOWN])}{rest}>"


def as_html(kind: str, window: Shown, epoch: Shown) -> str:
    def row(tag: str, *cells: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    def cell(values: Shown, name: str) -> str:
        return values if isinstance(values, str) else f"{values.get(name, math.nan):.6g}"

    names = next((list(each) for each in (epoch, window) if not isinstance(each, str)), [""])
    body = "".join(row("td", name, cell(window, name), cell(epoch, name)) for name in names)
    return f"<table>{row('th', kind, 'window', 'epoch')}{body}</table>"
