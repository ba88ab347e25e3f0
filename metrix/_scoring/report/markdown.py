"""Markdown for a model card or a pull request, in which users' text stays text."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

from metrix._scoring.report.sections import Section
from metrix._util.text import printable

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!#]")
# GitHub makes links and emoji after these even if they are escaped, but not across a word joiner.
_LINKED = re.compile(r"([@#:]|www\.)(?=\S)", re.IGNORECASE)


def escaped(text: object) -> str:
    return _unlinked(_MARKUP.sub(r"\\\g<0>", printable(text)))


def _unlinked(text: str) -> str:
    return _LINKED.sub(r"\1&NoBreak;", text)


def table(rows: Sequence[Sequence[str]], *, is_prose: bool = False) -> str:
    """Numbers are aligned on the right. The first column, and a last of prose, are not."""
    lines = [list(map(escaped, row)) for row in rows]
    rule = [":--", *["--:"] * (len(rows[0]) - 1 - is_prose), *[":--"] * is_prose]
    return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], rule, *lines[1:]))


def document(
    extent: str,
    sentences: Iterable[str],
    tables: Iterable[str],
    details: Mapping[str, Iterable[Section]],
    provenance: Mapping[str, str],
) -> str:
    """The results, and then what few readers need, which a click unfolds."""
    parts = [f"**Against the baseline, on {extent}**", *map(_paragraph, sentences), *tables]
    for title, sections in details.items():
        if shown := [f"**{x.title}**\n\n{table(x.rows, is_prose=x.is_prose)}" for x in sections]:
            parts.append(_folded(title, "\n\n".join(shown)))
    sources = "\n".join(f"- **{escaped(name)}:** {escaped(x)}" for name, x in provenance.items())
    return "\n\n".join([*parts, _folded("What was measured", sources)]) + "\n"


def _paragraph(text: str) -> str:
    """A sentence may begin with a name, which must not start a list."""
    return re.sub(r"^(\d*)([-+.)=])", r"\1\\\2", escaped(text).lstrip())


def _folded(title: str, content: str) -> str:
    summary = _unlinked(html.escape(printable(title), quote=False))
    return f"<details><summary>{summary}</summary>\n\n{content}\n\n</details>"
