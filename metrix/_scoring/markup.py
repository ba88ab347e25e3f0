"""Builds HTML in which users' text stays text."""

import html
from collections.abc import Iterable
from importlib import resources

from metrix._util.text import printable


class Markup(str):
    """HTML that is known to be safe. `tag` escapes every other string."""


def tag(name: str, *children: str, kind: str = "") -> Markup:
    inside = "".join(
        child if isinstance(child, Markup) else html.escape(printable(child)) for child in children
    )
    attribute = f' class="{kind.strip()}"' if kind else ""
    return Markup(f"<{name}{attribute}>{inside}</{name}>")


def svg(width: int, height: int, label: str, shapes: str) -> Markup:
    """A chart. Its `label` and `shapes` are not escaped, so they must hold no text of a user's."""
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    return Markup(f'<svg {size} role="img" aria-label="{label}">{shapes}</svg>')


def document(title: str, parts: Iterable[Markup]) -> str:
    """A whole page, with no script and nothing to fetch."""
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"{tag('title', f'metrix: {title}')}\n<style>\n{style}</style>\n</head>\n"
        "<body>\n" + "\n".join(parts) + "\n</body>\n</html>\n"
    )
