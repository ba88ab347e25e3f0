"""Loads some columns of a CSV, TSV, Parquet or JSON Lines file into DuckDB."""

import contextlib
import csv
import dataclasses
import glob
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from metrix._cli.data.text import decoded, folded, split_fields
from metrix._cli.output import InputError
from metrix._data.texts import JSON_LINES
from metrix._util.extras import require
from metrix._util.text import listing

Database: TypeAlias = Any

# DuckDB would otherwise download extensions. Beyond its memory limit, it spills to disk.
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "400MB",
}
_HEAD_BYTES, _MOST_TITLE_LINES = 2**20, 50
_ENCODINGS = {"utf_8": "utf-8", "utf_16": "utf-16", "cp1252": "latin-1"}


@contextlib.contextmanager
def connected() -> Iterator[Database]:
    duckdb = require("duckdb", extra="tables")
    with (
        tempfile.TemporaryDirectory(prefix="metrix-") as folder,
        duckdb.connect(config=_SETTINGS | {"temp_directory": folder}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        yield database


class _Dialect(NamedTuple):
    """How a CSV file is written. Its header is the last of the lines that are skipped."""

    encoding: str
    separator: str
    skipped: int
    names: list[str]


@dataclasses.dataclass(frozen=True)
class File:
    """A file whose columns lie in the table `name`, as c0, c1 and so on.

    A row's `rowid` counts the file's rows that have anything in them.
    """

    path: Path
    name: str
    columns: dict[str, str]
    dialect: _Dialect | None

    def place(self, row: int) -> str:
        """Where a row is, for an error. DuckDB doesn't count lines, so they are counted here."""
        if self.path.suffix.lower() == ".parquet":
            return f"{self.path}, row {row + 1}"
        with self.path.open(
            encoding=self.dialect and self.dialect.encoding, errors="replace", newline=""
        ) as file:
            lines: Iterator[int] = (number for number, line in enumerate(file, 1) if line.strip())
            if own := self.dialect:
                rows = csv.reader(
                    itertools.islice(file, own.skipped, None), delimiter=own.separator
                )
                lines = (own.skipped + rows.line_num for x in rows if "".join(x).strip())
            return f"{self.path}, line {next(itertools.islice(lines, row, None), row + 1)}"


def load(database: Database, path: Path, name: str, needed: Sequence[str], optional: str) -> File:
    """Load the `needed` columns, and the `optional` one if the file has it."""
    path.stat()
    suffix, dialect, given = path.suffix.lower(), None, [glob.escape(str(path.absolute()))]
    try:
        if suffix == ".parquet":
            source, keep = "read_parquet($1)", "true"
        elif suffix in JSON_LINES:
            source, keep = "read_ndjson($1, sample_size = -1, maximum_depth = 2)", "true"
        else:
            dialect = _dialect(path, needed)
            source, keep = _csv(dialect)
        names = (
            dialect.names
            if dialect
            else [x[0] for x in database.execute(f"DESCRIBE FROM {source}", given).fetchall()]
        )
        wanted = dict.fromkeys([*needed, *[optional] * (optional in names)])
        places = [_place_of(each, names, path) for each in wanted]
        picked = ", ".join(f"#{place + 1} AS c{number}" for number, place in enumerate(places))
        database.execute(
            f"CREATE TABLE {name} AS SELECT {picked} FROM {source} WHERE {keep}", given
        )
    except require("duckdb", extra="tables").Error as error:
        cause = re.split(r"\n\s*\n|\nPossible|\nLINE", str(error))[0].partition("Error: ")[2]
        raise InputError(f"{path} can't be read as a table: {cause}") from None
    return File(path, name, {each: f"c{number}" for number, each in enumerate(wanted)}, dialect)


def _csv(dialect: _Dialect) -> tuple[str, str]:
    """The source of a CSV file's cells as text, and the condition that a row isn't empty."""
    cells = [f"f{number}" for number in range(len(dialect.names) + 1)]
    types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    options = (
        f"auto_detect = false, header = false, columns = {{{types}}}, null_padding = true, "
        "parallel = false, strict_mode = false, quote = '\"', escape = '\"', "
        f"skip = {dialect.skipped}, delim = '{dialect.separator}', "
        f"encoding = '{_ENCODINGS[dialect.encoding]}'"
    )
    # A row with more cells than the header has had its columns shifted.
    row = ", ".join(cells)
    too_many = f"error('a row has more cells than the header: ' || concat_ws(' | ', {row}))"
    is_filled = f"if(trim({cells[-1]}) <> '', {too_many}, trim(concat({row})) <> '')"
    return f"read_csv($1, {options})", is_filled


def _dialect(path: Path, needed: Sequence[str]) -> _Dialect:
    """The header is the first line that has the most of the needed names, by any separator."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    # The head must not end within a character. No usual one has a byte of a line feed in it.
    cut = len(head) if len(head) < _HEAD_BYTES else head.rfind(b"\n") + 1
    encoding, text = decoded(head[: cut + head[cut : cut + 1].count(0)], path)
    if encoding not in _ENCODINGS:
        raise InputError(f"{path}: save it as UTF-8")
    lines, wanted = re.split(r"\r\n|\r|\n", text)[:_MOST_TITLE_LINES], set(map(_key, needed))
    choices = [
        _Dialect(encoding, separator, number, split_fields(line, separator))
        for number, line in enumerate(lines, 1)
        for separator in ",;\t|"
    ]
    return max(choices, key=lambda x: (len(wanted & set(map(_key, x.names))), len(x.names) > 1))


def _place_of(name: str, names: Sequence[str], path: Path) -> int:
    exact = [at for at, each in enumerate(names) if each == name]
    places = exact or [at for at, each in enumerate(names) if _key(each) == _key(name)]
    if len(places) != 1:
        fault = "two columns" if places else "no column"
        raise InputError(f"{path} has {fault} named {name!r}; its columns are {listing(names, 20)}")
    return places[0]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", folded(name).strip())
