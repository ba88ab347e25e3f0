"""The command `evaluate`."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Iterator

import metrix
from metrix._cli import values
from metrix._cli.commands.checks import check_outputs
from metrix._cli.commands.judging import judged
from metrix._cli.data.sources import refuse
from metrix._cli.output import Outcome, as_json
from metrix._cli.tables import reading
from metrix._cli.tables.table import Predictions, open_tables
from metrix._cli.tables.trec import open_runs
from metrix._data.batch import count_examples
from metrix._scoring.saved.choices import without_repeats
from metrix._scoring.saved.predictions import compare_columns
from metrix._statistics.proportions import LEVEL
from metrix._util.text import interval, number, table

_TABLE_FLAGS = ("label", "pred", "id", "by", "cluster", "where", "positive", "decimal")


def evaluate(args: Namespace) -> Outcome:
    check_outputs([args.html, args.markdown], [*args.file, args.labels])
    if args.max_drop is None:
        refuse(args, ["judge_by"], "without --max-drop")
    with _opened(args) as predictions:
        if len(predictions.titles) == 1:
            refuse(args, ["max_drop", "html", "markdown"], "with one model's predictions")
            return _values(predictions)
        return judged(compare_columns(predictions, predictions.titles, predictions.metrics), args)


@contextlib.contextmanager
def _opened(args: Namespace) -> Iterator[Predictions]:
    if args.labels is None or any(getattr(args, name) for name in _TABLE_FLAGS):
        with reading.connected() as database:
            yield open_tables(database, args)
    elif args.labels.suffix.lower() == ".json":
        from metrix._cli.tables.coco import open_results

        refuse(args, ["metrics"], "with COCO's files, which get COCO's figures")
        yield open_results(args.file, args.labels, [metrix.DetectionAP(box_format="xywh")])
    else:
        metrics = values.metrics(args.metrics or ["ndcg@10,mean_average_precision,mrr"])
        yield open_runs(args.file, args.labels, metrics or [])


def _values(predictions: Predictions) -> Outcome:
    """One model's values with their intervals."""
    metric, count = metrix.CompositeEvalMetric(list(map(metrix.Bootstrap, predictions.metrics))), 0
    for batch in predictions:
        metric.update(batch.labels, batch.inputs["0"], group=batch.group, cluster=batch.cluster)
        count += count_examples(batch)
    # Unlike `result` and `intervals`, these give the cells of a matrix too.
    found = without_repeats(metric._flat(metric.get_global_name_value(), most_axes=math.inf))
    intervals = without_repeats(metric._intervals(LEVEL, False, "", most_axes=math.inf))
    rows = [("metric", "value", "95% interval")]
    for name, value in found.items():
        rows.append((name, number(value), interval(intervals[name])))
    fields = {"metrics": found, "intervals": intervals, "num_examples": count}
    return Outcome(
        f"{count:,} examples\n\n{table(rows, of_numbers=True)}", as_json("evaluate", fields)
    )
