"""Reads a loaded column as numbers, as classes or as text, and names the line of any bad cell."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from metrix._cli.data.text import folded
from metrix._cli.output import InputError
from metrix._cli.tables.reading import Database, File, quoted
from metrix.inputs._class_names import ClassNames

MAX_NAMES = 100_000
_MOSTLY = 0.9  # A column with this share of numbers is one of numbers, with some bad cells.
_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}([{}]\d{{3}})+"
_MISSING = "'na', 'n/a', '#n/a', 'nan', 'null', '<na>'"


@dataclasses.dataclass(frozen=True)
class TableColumn:
    """A column of a file. Its `text` and `number` are expressions in SQL."""

    database: Database
    file: File
    title: str
    decimal: str | None = None
    may_be_empty: bool = False

    def __post_init__(self) -> None:
        cell = self._cell
        if self._type.startswith(("STRUCT", "MAP")):
            self.refuse("true", "holds an object; save the value in it as a column of its own")
        is_blank = f"{cell} IS NULL" + f" OR {self.text} = ''" * (
            self._is_text and not self.may_be_empty
        )
        is_blank += f" OR isnan({cell})" * (self._type in ("FLOAT", "DOUBLE"))
        self.refuse(is_blank, "is empty; fill it in, or remove the row")
        if self.has_lists:
            self.refuse(f"list_count({cell}) < len({cell})", "has an empty entry; fill it in")

    @property
    def text(self) -> str:
        return f"{self._cell}::VARCHAR"

    @property
    def texts(self) -> str:
        """The text, or the list of them, such as an answer's references or a sentence's tags."""
        return (
            f"{self._cell}::VARCHAR{'[]' * self._type.count('[')}" if self.has_lists else self.text
        )

    @property
    def name(self) -> str:
        """The text as the name of a class or a group. pandas may write the class 1 as 1.0."""
        whole = rf"regexp_replace({self.text}, '^(-?\d+)\.0$', '\1')"
        return f"if(contains({self.text}, '.0'), {whole}, {self.text})"

    @functools.cached_property
    def number(self) -> str:
        if self.has_lists:
            numbers = f"TRY_CAST({self._cell} AS DOUBLE[])"
            width = self.value(f"mode(len({self._cell}))")
            is_odd = f"len({numbers}) <> {width} OR list_count({numbers}) <> {width}"
            self.refuse(is_odd, f"is no list of {width} numbers")
            return numbers
        if not self._is_text:
            return f"{self._cell}::DOUBLE"
        if not self.has_numbers:
            self.refuse(f"{self._parsed} IS NULL", "is no number")
        return self._parsed

    @property
    def has_lists(self) -> bool:
        return self._type.endswith("]")

    @functools.cached_property
    def has_numbers(self) -> bool:
        if not self._is_text:
            return not self._type.startswith("VARCHAR")
        is_known = f"lower({self.text}) NOT IN ({_MISSING})"
        share = self.value(f"avg(({self._parsed} IS NOT NULL)::INT) FILTER ({is_known})")
        if is_mostly := (share or 0) >= _MOSTLY:
            self.refuse(f"{self._parsed} IS NULL OR NOT {is_known}", "is no number")
        return bool(is_mostly)

    @functools.cached_property
    def has_integers(self) -> bool:
        if self.has_lists or not self.has_numbers:
            return False
        return bool(self.value(f"bool_and({self.number} % 1 = 0 AND abs({self.number}) < 2e9)"))

    def value(self, expression: str) -> Any:
        return self.database.execute(f"SELECT {expression} FROM {self.file.name}").fetchone()[0]

    def refuse(self, condition: str, fault: str) -> None:
        """Raise for the first row of which the condition holds."""
        query = (
            f"SELECT rowid, {self.text} FROM {self.file.name} WHERE {condition} ORDER BY 1 LIMIT 1"
        )
        if found := self.database.execute(query).fetchone():
            shown = f" ({found[1]!r:.60})" * bool(found[1])
            raise InputError(f"{self.file.place(found[0])}: {self.title!r}{shown} {fault}")

    @property
    def _cell(self) -> str:
        return f"{self.file.name}.{self.file.columns[self.title]}"

    @functools.cached_property
    def _type(self) -> str:
        return str(self.value(f"typeof(any_value({self._cell}))"))

    @property
    def _is_text(self) -> bool:
        return not (
            self.has_lists
            or self._type.startswith(("BOOL", "FLOAT", "DOUBLE", "DECIMAL"))
            or "INT" in self._type
        )

    @functools.cached_property
    def _parsed(self) -> str:
        """The text as a number or as NULL. Spreadsheets write truth values as words."""
        mark = self.decimal or self._decimal_mark()
        plain, other = self.text, ",."[mark == ","]
        if self.decimal:
            pattern = rf"{_THOUSANDS.format(other)}([{mark}]\d*)?"
            is_grouped = f"regexp_full_match({plain}, '{pattern}')"
            plain = f"if({is_grouped}, replace({plain}, '{other}', ''), {plain})"
        words = f"CASE lower({self.text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        digits = f"translate({plain}, '{mark}\u2212', '.-')"
        return f"coalesce(TRY_CAST({digits} AS DOUBLE), {words})"

    def _decimal_mark(self) -> str:
        def cells(pattern: str) -> str:
            return f"regexp_full_match({self.text}, '{pattern}')"

        def count(pattern: str) -> int:
            return int(self.value(f"count_if({cells(pattern)})") or 0)

        has = {mark: count(rf"[+-]?[\d.,]*[{mark}][\d.,]*\d([eE][+-]?\d+)?") for mark in ".,"}
        # Where semicolons part the cells, a point may well part thousands.
        is_european = self.file.dialect is not None and self.file.dialect.separator == ";"
        for mark in ",." if is_european else ",":
            if has[mark] and (all(has.values()) or count(_THOUSANDS.format(mark)) == has[mark]):
                fault = "may have a decimal mark or a thousands mark; name the first with --decimal"
                self.refuse(cells(rf"[+-]?\d.*[{mark}].*"), fault)
        return "," if has[","] else "."


def names_in(columns: Sequence[TableColumn], what: str) -> list[ClassNames]:
    """The distinct values of each column, as integers if those of all are."""
    are_integers, found = all(each.has_integers for each in columns), []
    if are_integers and what == "groups":  # Truth values keep their names.
        are_integers = columns[0].value(f"bool_or({columns[0].text} ~ '.*[0-9].*')")
    for each in columns:
        value = f"{each.number}::INT" if are_integers else each.name
        query = f"SELECT DISTINCT {value} FROM {each.file.name} LIMIT {MAX_NAMES + 1}"
        found.append(sorted(name for (name,) in each.database.execute(query).fetchall()))
    names = set[Any]().union(*found)
    if len(names) > MAX_NAMES:
        raise InputError(f"{columns[0].title!r} has over {MAX_NAMES:,} different {what}")
    # R, Python and spreadsheets write these for empty cells. As a group, NA may well be a place.
    if what == "classes" and (marks := names & {"NA", "NaN", "nan", "<NA>", "#N/A"}):
        for each in columns:
            fault = "stands for an empty cell; fill it in, or rename it if it is a class"
            each.refuse(f"{each.text} = {quoted(min(marks))}", fault)
    seen: dict[str, Any] = {}
    for name in sorted(names):
        if seen.setdefault(folded(str(name)), name) != name:
            raise InputError(
                f"the {what} {seen[folded(name)]!r} and {name!r} differ only in letter case or "
                "in Unicode form; spell them alike, or tell them apart in another way"
            )
    return list(found)


def ids_of(column: TableColumn, names: ClassNames, kind: str) -> str:
    """The expression of the integers that stand for these names, which `kind` is the type of."""
    if isinstance(names[0], int):
        return f"{column.number}::INT"
    listed = ", ".join(quoted(str(name)) for name in names)
    column.database.execute(f"CREATE TYPE IF NOT EXISTS {kind} AS ENUM ({listed})")
    return f"enum_code({column.name}::{kind})::INT"
