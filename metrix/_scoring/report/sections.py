"""The tables of where the damage is, which the terminal, the page and Markdown all show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from metrix._scoring.damage import Example, Slice, Token
from metrix._util.text import interval, number

_LONGEST_NAME = 80


class Section(NamedTuple):
    """A table, whose first row has the headings. Its last column `is_prose` or a number."""

    title: str
    rows: list[list[str]]
    is_prose: bool = False


class HasDamage(Protocol):
    @property
    def loss_unit(self) -> str | None: ...
    @property
    def worst(self) -> Sequence[Example]: ...
    @property
    def worst_tokens(self) -> Sequence[Token]: ...
    @property
    def loss_by(self) -> Mapping[str, Sequence[Slice]]: ...


def damage(report: HasDamage, most: int) -> Iterator[Section]:
    """Each table that has rows, with up to `most` of them."""
    unit, has_ranks = str(report.loss_unit), any(each.process for each in report.worst)

    def place(each: Example | Token) -> str:
        return f"{each.index} of process {each.process}" if has_ranks else str(each.index)

    for kind, slices in report.loss_by.items():
        rows = [
            [x.name, f"{x.count:,}", number(x.loss, "+"), interval(x.interval, "+")]
            for x in slices[: most if kind == "class" else None]
        ]
        yield Section(f"By {kind}", [[kind, "count", unit, "95% interval"], *rows])
    if report.worst:
        has_names = any(each.name for each in report.worst)
        rows = [[place(x), f"{x.loss:+.3g}", shortened(x.name or "")] for x in report.worst[:most]]
        rows.insert(
            0, ["example", f"{unit} in all" if report.worst_tokens else unit, "name or text"]
        )
        yield Section("Worst examples", [row[: 2 + has_names] for row in rows], has_names)
    if report.worst_tokens:
        rows = [
            [
                place(x),
                str(x.position),
                *(f"{p:.3g}" for p in x.probabilities),
                f"{x.context}⟦{x.text}⟧",
            ]
            for x in report.worst_tokens[:most]
        ]
        headings = ["example", "position", "baseline's p", "candidate's p", "⟦token⟧ in context"]
        yield Section("Worst tokens", [headings, *rows], is_prose=True)


def shortened(text: str) -> str:
    """It keeps both ends, since a text is known by its start and a path by its end."""
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"
