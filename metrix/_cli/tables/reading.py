"""Loads some columns of a CSV, TSV, Parquet, JSON or JSON Lines file into DuckDB."""

import contextlib
import csv
import dataclasses
import glob
import itertools
import re
import shutil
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
_END = "\x1a"  # DOS tools also end their files with it.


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
        if self.path.suffix.lower() in (".parquet", ".json"):
            return f"{self.path}, row {row + 1}"
        with self.path.open(
            encoding=self.dialect and self.dialect.encoding, errors="replace", newline=""
        ) as file:
            lines: Iterator[int] = (number for number, line in enumerate(file, 1) if line.strip())
            if own := self.dialect:
                rows = csv.reader(
                    itertools.islice(file, own.skipped, None), delimiter=own.separator
                )
                filled = (x for x in rows if "".join(x).strip() or len(x) == len(own.names) == 1)
                lines = (own.skipped + rows.line_num for _ in filled)
            return f"{self.path}, line {next(itertools.islice(lines, row, None), row + 1)}"


def load(
    database: Database, path: Path, name: str, needed: Sequence[str], optional: Sequence[str]
) -> File:
    """Load the `needed` columns, and those of the `optional` ones that the file has."""
    path.stat()
    suffix, dialect, keep = path.suffix.lower(), None, "true"
    try:
        with tempfile.TemporaryDirectory(prefix="metrix-") as folder:
            if suffix == ".parquet":
                source = f"read_parquet({_only(path)})"
            elif suffix in (".json", *JSON_LINES):
                source = _json(database, path)
            else:
                dialect = _dialect(path, needed)
                source, keep = _csv(_plain_copy(path, dialect, Path(folder)), dialect)
            types = _types(database, source)
            names = dialect.names if dialect else list(types)
            wanted = dict.fromkeys([*needed, *(each for each in optional if each in names)])
            places = [_place_of(each, names, path) for each in wanted]
            # Trimming is slow, so it is done once.
            cells = [
                f"trim(#{at}, ' \t\r\u00a0')" if kind == "VARCHAR" else f"#{at}"
                for at, kind in enumerate(types.values(), 1)
            ]
            picked = ", ".join(f"{cells[place]} AS c{at}" for at, place in enumerate(places))
            picked += f", {_is_joined(dialect)} AS is_joined" if dialect else ""
            database.execute(f"CREATE TABLE {name} AS SELECT {picked} FROM {source} WHERE {keep}")
    except require("duckdb", extra="tables").Error as error:
        # A row with an open quote goes on to the file's end, so only its first line is shown.
        short = re.sub(r"(?s)(Original Line:[^\n]*).*(?=\nValue with unterm)", r"\1", str(error))
        cause = re.split(r"\n\s*\n|\nPossible|\nLINE", short)[0].partition("Error: ")[2]
        cause = cause.replace(" in line ", " near line ")  # It counts one too many in JSON.
        raise InputError(f"{path} can't be read as a table: {cause}") from None
    except UnicodeError:
        raise InputError(f"{path} is not all in one encoding; save it as UTF-8") from None
    file = File(path, name, {each: f"c{number}" for number, each in enumerate(wanted)}, dialect)
    # Among true texts of several lines, some would not look like rows.
    query = f"SELECT min(rowid) FROM {name} WHERE is_joined NOTNULL HAVING bool_and(is_joined)"
    if dialect and (joined := database.execute(query).fetchone()):
        raise InputError(
            f"{file.place(joined[0])}: a quote ends here that began on an earlier line, and "
            'those lines all look like rows. If they are, write a quote within a cell as ""; if '
            "they are one text, save the table as Parquet or JSON Lines"
        )
    if suffix == ".json" and database.execute(f"SELECT count(*) FROM {name}").fetchone() == (1,):
        raise InputError(
            f'{path} holds one object; save one for each row, as orient="records" does'
        )
    return file


def quoted(text: str) -> str:
    """The text as a string in SQL."""
    return "'" + text.replace("'", "''") + "'"


def _only(path: Path) -> str:
    """The pattern that matches this file alone."""
    return quoted(glob.escape(str(path.absolute())))


def _types(database: Database, source: str) -> dict[str, str]:
    return {x[0]: x[1] for x in database.execute(f"DESCRIBE FROM {source}").fetchall()}


def _json(database: Database, path: Path) -> str:
    """The source of the file's values, with strings as they were written."""
    read = "read_json" if path.suffix.lower() == ".json" else "read_ndjson"
    # At this depth, DuckDB tells objects from strings.
    found = _types(database, f"{read}({_only(path)}, sample_size = -1, maximum_depth = 3)")
    types = (f"{quoted(name)}: {quoted(_as_written(kind))}" for name, kind in found.items())
    return f"{read}({_only(path)}, columns = {{{', '.join(types)}}})"


def _as_written(kind: str) -> str:
    """DuckDB would take some strings for dates, and keep their quotes where types are mixed."""
    if kind.startswith(("STRUCT", "MAP")):
        return "MAP(VARCHAR, JSON)"
    return re.sub(r"^(JSON|DATE|TIME|UUID)[A-Z_ ]*", "VARCHAR", kind)


def _plain_copy(path: Path, dialect: _Dialect, folder: Path) -> Path:
    """The rows in UTF-8, on the same lines and with one kind of line end, as DuckDB needs them."""
    copy = folder / "rows.csv"
    with path.open(encoding=dialect.encoding) as old, copy.open("w", encoding="utf-8") as new:
        new.writelines("\n" for _ in itertools.islice(old, dialect.skipped))
        shutil.copyfileobj(old, new)
        # DuckDB lets the file's end close a quote. After an open one, this row is an error.
        new.write(f'\n"{_END}"\n')
    return copy


def _csv(path: Path, dialect: _Dialect) -> tuple[str, str]:
    """The source of a CSV file's cells as text, and the condition that a row isn't empty."""
    cells = [f"f{number}" for number in range(len(dialect.names) + 1)]
    types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    # Unless DuckDB is strict, a quote that isn't closed swallows the rows after it. No cell reads
    # as NULL, which is left for those that a short row lacks.
    options = (
        f"auto_detect = false, header = false, columns = {{{types}}}, null_padding = true, "
        "parallel = false, strict_mode = true, quote = '\"', escape = '\"', "
        f"nullstr = '{_END * 2}', delim = '{dialect.separator}'"
    )
    row = ", ".join(cells)
    is_header = " AND ".join(f"f{at} = {quoted(x)}" for at, x in enumerate(dialect.names) if x)
    faults = {
        f"trim({cells[-1]}) <> ''": "a row has more cells than the header: ",
        is_header or "false": "the header comes again among the rows: ",
    }
    errors = (f"WHEN {x} THEN error('{y}' || concat_ws(' | ', {row}))" for x, y in faults.items())
    # In a file of one column, an empty cell is written as "".
    is_filled = f"trim(concat({row}), ' {_END}') <> ''" if dialect.names[1:] else f"f0 <> '{_END}'"
    return f"read_csv({_only(path)}, {options})", f"CASE {' '.join(errors)} ELSE {is_filled} END"


def _is_joined(dialect: _Dialect) -> str:
    """Whether each line of a row would be a row too, as when two stray quotes pair up.

    It is NULL for a row of one line.
    """
    cells, mark = [f"coalesce(f{at}, '')" for at in range(len(dialect.names))], dialect.separator
    row = f"concat_ws('{mark}', {', '.join(cells)})"
    lines = f"list_filter(string_split({row}, chr(10)), lambda x: x <> '')"
    fit = f"list_transform({lines}, lambda x: len(string_split(x, '{mark}')) = {len(cells)})"
    return f"CASE WHEN contains({row}, chr(10)) THEN list_bool_and({fit}) END"


def _dialect(path: Path, needed: Sequence[str]) -> _Dialect:
    """The header is the first line that has the most of the needed names, by any separator."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    # The head must not end within a character. No usual one has a byte of a line feed in it.
    cut = len(head) if len(head) < _HEAD_BYTES else head.rfind(b"\n") + 1
    encoding, text = decoded(head[: cut + head[cut : cut + 1].count(0)], path)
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
