"""Columns of predictions from one table, or from several that are joined by an id."""

import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from metrix._cli import values
from metrix._cli.output import InputError
from metrix._cli.tables.columns import TableColumn, ids_of, names_in
from metrix._cli.tables.reading import Database, File, load
from metrix._core.base import EvalMetric
from metrix._core.registry import find
from metrix._data.batch import Batch
from metrix._data.source import Source
from metrix._metrics.classification.clustering import FromContingency
from metrix._metrics.classification.ranking import Ranking
from metrix._metrics.text.base import FromTextCounts
from metrix._metrics.text.sampling import MajorityVote
from metrix._scoring.saved.choices import KnownClasses, mean_score, with_groups
from metrix._scoring.saved.predictions import batch_of
from metrix._util.text import listing
from metrix._util.typing import HostArray
from metrix.inputs import Classes

_ROWS_AT_ONCE = 2**17
# lm-evaluation-harness logs each question once for every way of reading its answer.
_FILTER = "filter"
# It also logs a hash of each question, which tells whether two files are of the same task.
_QUESTION = "doc_hash"


@dataclasses.dataclass(frozen=True)
class Predictions(Source):
    """Batches with a column for each of the `titles`, and the metrics for them."""

    titles: Sequence[str]
    metrics: Sequence[EvalMetric]
    read: Callable[[], Iterator[Batch]]
    description: str
    name: Callable[[int], str | None] = lambda _: None

    def __iter__(self) -> Iterator[Batch]:
        return self.read()

    def example_name(self, index: int) -> str | None:
        return self.name(index)


def open_tables(database: Database, args: Namespace) -> Predictions:
    paths, own = zip(*_files_and_predictions(args), strict=True)
    shared = [args.id, *(column for column, _ in args.where)]
    same = [x for x in (args.label, _QUESTION) if x and x not in args.pred and paths[1:]]
    files = []
    for number, (path, names) in enumerate(zip(paths, own, strict=True)):
        extra = [] if number else [args.label, args.by, args.cluster]
        needed = [name for name in (*names, *shared, *extra) if name is not None]
        files.append(load(database, path, f"t{number}", needed, [_FILTER, *same]))
        _select_rows(database, files[-1], args)

    def column(name: str, file: File = files[0]) -> TableColumn:
        return TableColumn(database, file, name, args.decimal)

    kinds = [find(name)[0] for name in values.metric_names(args.metrics or ["accuracy"])]
    # A model that heard no word in a recording writes an empty text.
    may_be_empty = all(issubclass(kind, FromTextCounts) for kind in kinds)
    preds = [
        TableColumn(database, file, name, args.decimal, may_be_empty)
        for file, names in zip(files, own, strict=True)
        for name in names
    ]
    source = _joined([column(args.id, file) for file in files]) if args.id else files[0].name
    for title, file in itertools.product(same, files[1:]):
        if title in files[0].columns and title in file.columns:
            _check_same(column(title), column(title, file), source)
    metrics, (*predicted, labels) = _settled(args, kinds, preds, args.label and column(args.label))
    groups = names_in([column(args.by)], "groups")[0] if args.by else None
    group = ids_of(column(args.by), groups, "groups") if groups else "NULL"
    cluster = f"(hash({column(args.cluster).text}) % 2147483647)::INT" if args.cluster else "NULL"
    wanted = ", ".join(f"{x} AS c{at}" for at, x in enumerate([labels, group, cluster, *predicted]))
    database.execute(f"CREATE VIEW wanted AS SELECT t0.rowid AS line, {wanted} FROM {source}")
    if files[1:]:  # A join would be done again for each batch.
        database.execute("CREATE TABLE joined AS FROM wanted ORDER BY line")
    rows = "joined" if files[1:] else "wanted"
    is_given = [x != "NULL" for x in (labels, group, cluster, *predicted)]

    def read() -> Iterator[Batch]:
        (last,) = database.execute("SELECT max(rowid) FROM t0").fetchone()
        for start in range(0, last + 1, _ROWS_AT_ONCE):
            query = f"FROM {rows} WHERE line >= {start} AND line < {start + _ROWS_AT_ONCE}"
            _, *found = database.execute(query).fetchnumpy().values()
            truth, in_group, ids, *columns = (
                _array(x) if is_there else None for x, is_there in zip(found, is_given, strict=True)
            )
            yield batch_of(columns, truth, group=in_group, cluster=ids)

    def name(index: int) -> str:
        query = f"SELECT rowid FROM t0 LIMIT 1 OFFSET {index}"
        return files[0].place(database.execute(query).fetchone()[0])

    titles = list(map(str, args.file)) if args.file[1:] else args.pred
    if len(set(titles)) < len(titles):
        raise InputError(f"{listing(titles)}: one of them is given twice")
    return Predictions(titles, with_groups(metrics, groups), read, listing(paths, 99), name)


def _files_and_predictions(args: Namespace) -> list[tuple[Path, list[str]]]:
    """Each file with its columns of predictions. The first file has the labels."""
    if args.labels and not args.label:
        raise InputError(f"name the column of labels in {args.labels} with --label")
    if not args.pred:
        raise InputError("name the column of predictions with --pred, or give a run's --labels")
    found: list[tuple[Path, list[str]]] = [(args.labels, [])] if args.labels else []
    if len(args.file) == 1:
        found.append((args.file[0], args.pred))
    else:
        found += [(path, [name]) for path, name in zip(args.file, itertools.cycle(args.pred))]
    has_each = len(args.file) == 1 or len(args.pred) in (1, len(args.file))
    if len(found) > 1 and (args.id is None or not has_each):
        raise InputError("several files are joined by --id, and take one --pred, or one for each")
    return found


def _select_rows(database: Database, file: File, args: Namespace) -> None:
    for name, value in args.where:
        TableColumn(database, file, name)  # An empty cell is an error here too.
        cell = f"trim({file.columns[name]}::VARCHAR)"
        database.execute(f"DELETE FROM {file.name} WHERE {cell} IS DISTINCT FROM $1", [value])
    if not database.execute(f"SELECT count(*) FROM {file.name}").fetchone()[0]:
        raise InputError(f"{file.path} has no rows{' for --where' * bool(args.where)}")
    if file.dialect is None and _FILTER in file.columns and args.by != _FILTER:
        query = f"SELECT DISTINCT {file.columns[_FILTER]} FROM {file.name} ORDER BY 1"
        if len(kinds := [x for (x,) in database.execute(query).fetchall()]) > 1:
            raise InputError(
                f"{file.path} has rows for the filters {listing(kinds)}; pick one, as with --where "
                f"{_FILTER}={kinds[0]}, or give --by {_FILTER}"
            )


def _joined(ids: Sequence[TableColumn]) -> str:
    """The tables side by side, once every id is known to be in each of them exactly once."""
    for own in ids:
        rows = f"SELECT min(rowid) FROM {own.file.name} GROUP BY {own.text}"
        own.refuse(f"rowid NOT IN ({rows})", "is repeated; give each row an id of its own")
    for other in ids[1:]:
        for a, b in ((ids[0], other), (other, ids[0])):
            a.refuse(
                f"{a.text} NOT IN (SELECT {b.text} FROM {b.file.name})",
                f"is missing from {b.file.path}",
            )
    joins = (f" JOIN {each.file.name} ON {each.text} = {ids[0].text}" for each in ids[1:])
    return ids[0].file.name + "".join(joins)


def _check_same(first: TableColumn, other: TableColumn, joined: str) -> None:
    """Rows with the same id and other labels are other examples, as after another shuffle."""
    differs = f"{first.name} <> {other.name}"
    if all(x.has_numbers and not x.has_lists for x in (first, other)):
        # Formats keep different numbers of digits.
        differs = f"abs({first.number} - {other.number}) > 1e-6 * (1 + abs({first.number}))"
    other.refuse(
        f"rowid IN (SELECT {other.file.name}.rowid FROM {joined} WHERE {differs})",
        f"is another in {first.file.path} for the same id; the files must hold the same examples",
    )


def _settled(
    args: Namespace, kinds: Sequence[type], preds: Sequence[TableColumn], labels: TableColumn | None
) -> tuple[list[EvalMetric], list[str]]:
    """The metrics, and the expressions of what they read: the predictions, then the labels."""
    if labels is None:
        numbers = [each.number for each in preds]
        if not args.metrics and (several := next((x for x in preds if x.has_lists), None)):
            raise InputError(
                f"{several.title!r} holds lists, and not one score for each row; give --label, or "
                "name --metrics for them, such as pass_at_1"
            )
        ends = [
            x.value(f"{end}({x.number})")
            for x in preds
            for end in ("min", "max")
            if not x.has_lists
        ]
        default = [mean_score(min(ends, default=0), max(ends, default=1))]
        metrics = values.metrics(args.metrics) or default
        if needy := next((each for each in metrics if each._binding().needs_labels), None):
            raise InputError(f"{needy.name} needs labels; name their column with --label")
        return metrics, [*numbers, "NULL"]
    are_texts = not all(each.has_numbers for each in (*preds, labels))
    if any(issubclass(x, FromTextCounts) or (x is MajorityVote and are_texts) for x in kinds):
        return values.metrics(args.metrics) or [], [each.texts for each in (*preds, labels)]
    reads_classes = [isinstance(getattr(kind, "inputs", None), Classes) for kind in kinds]
    # A metric of numbers must not read the ids that stand for names.
    numbers = [] if all(reads_classes) else [each.number for each in (*preds, labels)]
    if not any(reads_classes):
        return values.metrics(args.metrics) or [], numbers
    if labels.has_numbers and not labels.has_integers:
        raise InputError(
            f"{labels.title!r} holds no classes; name --metrics for numbers, such as mae"
        )
    if preds[0].has_lists:
        width = preds[0].value(f"max(len({preds[0].number}))")
        for each in preds[1:]:
            each.refuse(f"len({each.number}) <> {width}", f"has fewer or more than {width} scores")
        classes, read = KnownClasses(None, width), [each.number for each in (*preds, labels)]
    else:
        if not args.metrics and preds[0].has_numbers and not preds[0].has_integers:
            raise InputError(
                f"{preds[0].title!r} holds no classes; name --metrics for scores or numbers, such "
                "as auroc, acc:threshold=0.5 or mae"
            )
        are_clusters = all(issubclass(kind, FromContingency) for kind in kinds)
        ranks = any(issubclass(kind, Ranking) for kind in kinds)
        are_scores = not are_clusters and any(_has_scores(x, labels, ranks) for x in preds)
        found = names_in([labels] if are_scores else [labels, *preds], "classes")
        classes = KnownClasses.named(found, has_one_score=are_scores, positive=args.positive)
        read = [
            x.number if are_scores else ids_of(x, classes.names or (), "classes") for x in preds
        ]
        read.append(ids_of(labels, classes.names or (), "classes"))
    return values.metrics(args.metrics or ["accuracy"], classes) or [], read


def _has_scores(preds: TableColumn, labels: TableColumn, are_ranked: bool) -> bool:
    """Integers are classes, unless AUROC or its kin rank more than two of them, such as ratings."""
    if not (preds.has_integers and labels.has_numbers):
        return preds.has_numbers
    return are_ranked and preds.value(f"count(DISTINCT {preds.number})") > 2


def _array(column: HostArray) -> HostArray:
    """DuckDB gives lists as objects. Those of texts may differ in length, and then stay so."""
    has_lists = len(column) and isinstance(column[0], np.ndarray)
    return np.stack(list(column)) if has_lists and len(set(map(len, column))) == 1 else column
