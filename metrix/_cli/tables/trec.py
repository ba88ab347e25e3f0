"""Runs and judgements in TREC's formats, read as `trec_eval -c` reads them."""

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from metrix._cli.data.text import read_lines
from metrix._cli.output import InputError, note
from metrix._cli.tables.table import Predictions
from metrix._core.base import EvalMetric
from metrix._data.batch import Batch
from metrix._scoring.saved.predictions import batch_of

_QUERIES_AT_ONCE = 256
_RUN, _JUDGEMENTS = "query Q0 document rank score tag", "query 0 document grade"

ByQuery = dict[str, dict[str, float]]


def open_runs(paths: Sequence[Path], labels: Path, metrics: Sequence[EvalMetric]) -> Predictions:
    grades, runs = _read(labels, _JUDGEMENTS, 3), [_read(path, _RUN, 4) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if not run.keys() & grades.keys():
            raise InputError(f"{path} and {labels} have no query in common")
        if count := len(run.keys() - grades.keys()):
            note(f"{path}: {count:,} queries have no judgements, and don't count")
        if count := len(grades.keys() - run.keys()):
            note(f"{path}: {count:,} judged queries have no results, and score 0")
    queries = sorted(grades)

    def read() -> Iterator[Batch]:
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = [
                _row(grades[x], [run.get(x, {}) for run in runs])
                for x in queries[start : start + _QUERIES_AT_ONCE]
            ]
            table = np.full(
                (len(runs) + 1, len(rows), max(1, *(x.shape[1] for x in rows))), -np.inf, "f4"
            )
            for at, row in enumerate(rows):
                table[:, at, : row.shape[1]] = row
            # A negative grade counts as not relevant, and so does the padding.
            yield batch_of(table[1:], table[0].clip(0))

    return Predictions(list(map(str, paths)), metrics, read, f"judged by {labels}")


def _row(grades: dict[str, float], runs: Sequence[dict[str, float]]) -> np.ndarray:
    """A query's grades, and then for each run, scores without ties. What it missed has -inf."""
    relevant = (name for name, grade in grades.items() if grade > 0)
    items = list(dict.fromkeys([*relevant, *(name for run in runs for name in run)]))
    rows = [[grades.get(name, 0) for name in items]]
    for run in runs:
        # trec_eval ignores the ranks, and orders equal scores by name, from last to first.
        places = {name: at for at, name in enumerate(sorted(run, key=lambda x: (run[x], x)))}
        rows.append([places.get(name, -math.inf) for name in items])
    return np.array(rows, "f4")


def _read(path: Path, form: str, place: int) -> ByQuery:
    found: ByQuery = collections.defaultdict(dict)
    for number, line in read_lines(path):
        fields = line.split()
        try:
            value = float(fields[place]) if len(fields) == len(form.split()) else math.nan
        except ValueError:
            value = math.nan
        if math.isnan(value):
            raise InputError(f"{path}, line {number}: is not of the form {form!r}")
        if fields[2] in found[fields[0]]:
            raise InputError(f"{path}, line {number}: has {fields[2]!r} again for its query")
        found[fields[0]][fields[2]] = value
    return dict(found)
