"""Reads a loaded column as numbers, as classes or as text, and names the line of any bad cell."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from metrix._cli.output import InputError
from metrix._cli.tables.reading import Database, File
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

    def __post_init__(self) -> None:
        is_blank = f"{self._cell} IS NULL" + f" OR {self.text} = ''" * self._is_text
        self.refuse(is_blank, "is empty; fill it in, or remove the row")

    @property
    def text(self) -> str:
        return f"trim({self._cell}::VARCHAR, ' \t\r\u00a0')"

    @functools.cached_property
    def number(self) -> str:
        if not self._is_text:
            return f"{self._cell}::DOUBLE{'[]' * self.has_lists}"
        if not self.has_numbers:
            self.refuse(f"{self._parsed} IS NULL", "is no number")
        return self._parsed

    @property
    def has_lists(self) -> bool:
        return self._type.endswith("]")

    @functools.cached_property
    def has_numbers(self) -> bool:
        if not self._is_text:
            return True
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
        plain = (
            self.text
            if mark == "." and not self.decimal
            else f"replace({self.text}, '{',.'[mark == ',']}', '')"
        )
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


def names_in(columns: Sequence[TableColumn], what: str) -> ClassNames:
    """The distinct values of the columns, as integers if they all are."""
    are_integers, names = all(each.has_integers for each in columns), set[Any]()
    for each in columns:
        value = f"{each.number}::INT" if are_integers else each.text
        query = f"SELECT DISTINCT {value} FROM {each.file.name} LIMIT {MAX_NAMES + 1}"
        names.update(name for (name,) in each.database.execute(query).fetchall())
    if len(names) > MAX_NAMES:
        raise InputError(f"{columns[0].title!r} has over {MAX_NAMES:,} different {what}")
    seen: dict[str, Any] = {}
    for name in sorted(names):
        if seen.setdefault(str(name).casefold(), name) != name:
            raise InputError(
                f"the {what} {seen[name.casefold()]!r} and {name!r} differ only in letter case; "
                "spell them alike, or tell them apart in another way"
            )
    return sorted(names)


def ids_of(column: TableColumn, names: ClassNames, kind: str) -> str:
    """The expression of the integers that stand for these names, which `kind` is the type of."""
    if isinstance(names[0], int):
        return f"{column.number}::INT"
    listed = ", ".join("'" + str(name).replace("'", "''") + "'" for name in names)
    column.database.execute(f"CREATE TYPE IF NOT EXISTS {kind} AS ENUM ({listed})")
    return f"enum_code({column.text}::{kind})::INT"
