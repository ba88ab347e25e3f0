"""The commands `score`, `record` and `compare`."""

import contextlib
import dataclasses
import functools
import gc
import tempfile
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import metrix
from metrix import quant
from metrix._cli import values
from metrix._cli.commands.checks import check_outputs, chosen_metrics, naming_files, open_batches
from metrix._cli.commands.models import Opened, open_model
from metrix._cli.data.batches import Loader
from metrix._cli.data.corpus import TextLoader, check_tokenizers
from metrix._cli.data.sources import refuse, refuse_data_flags
from metrix._cli.output import InputError, Outcome, as_json, note
from metrix._cli.respelling import in_flags
from metrix._data.outputs import main_output
from metrix._engine.convert import holds_numbers
from metrix._models import Model, as_model, as_models
from metrix._models.recorded.model import SUFFIX, Recorded, sketch_serves
from metrix._scoring.report.cells import size
from metrix._scoring.report.leaderboard import Leaderboard
from metrix._scoring.stream import task_of
from metrix._util.text import printable

_STATUS = {None: 0, "pass": 0, "inconclusive": 3, "fail": 1}


def score(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), chosen_metrics(args)
    batches = open_batches(args, [opened], needs_labels=not args.random_input)
    with naming_files(args):
        result = metrix.score(opened.model, batches, metrics, task=args.task)
    result = dataclasses.replace(result, notes=tuple(map(in_flags, result.notes)))
    return Outcome(str(result), as_json("score", vars(result)))


def record(args: Namespace) -> Outcome:
    refuse(args, ["metrics"], "with record; name them when you compare")
    (opened,) = _sized(args, {args.model: open_model(args.model, args.provider)})
    output = args.output or opened.beside(SUFFIX)
    batches = open_batches(args, [opened], outputs=[output])
    with naming_files(args):
        metrix.record(opened.model, batches, output, task=args.task)
    text = f"Wrote {printable(output)}, of {size(output.stat().st_size)}"
    return Outcome(text, as_json("record", {"output": str(output)}))


def compare(args: Namespace) -> Outcome:
    if repeated := [text for text in args.candidate if args.candidate.count(text) > 1]:
        raise InputError(f"{repeated[0]} is given twice as a candidate")
    baseline = open_model(args.baseline, is_baseline=True)
    named = {text: _open_candidate(text, baseline, args) for text in args.candidate}
    (baseline,) = _sized(args, {args.baseline: baseline}, others=named)
    opened = [baseline, *_sized(args, named, others=[args.baseline])]
    outputs, batches = [args.html, args.markdown], None
    if isinstance(baseline.model, Recorded):
        args.task = task_of(None, args.task, baseline.model)
    if isinstance(baseline.model, Recorded) and args.data is None and not args.random_input:
        if not baseline.model.header.has_inputs:
            raise InputError(f"{args.baseline} holds no inputs; give the same --data as to record")
        refuse_data_flags(args, but=["metrics", "task", "max_examples"])
        check_outputs(outputs, [file for each in opened for file in each.files])
    else:
        batches = open_batches(args, opened, outputs=outputs)
    first, *others = as_models(*(each.model for each in opened), provider=args.provider)
    run: Callable[..., Any] = functools.partial(
        metrix.compare,
        batches=batches,
        metrics=chosen_metrics(args),
        max_examples=args.max_examples if batches is None else None,
        from_logits=False if args.probabilities else None,
        task=args.task,
    )
    candidates = dict(zip(_short_names(args.candidate), others, strict=True))
    # A Python callable stays in memory in any case, and two small models are best run in turns.
    can_free = all(each.files for each in (first, *others))
    with naming_files(args):
        if can_free and (len(others) > 1 or args.task == "next_token"):
            with _stand_in(first, others, batches, args) as stand_in:
                found = _one_by_one(run, stand_in, candidates)
        else:
            found = run(first, candidates)
    return judged(found, args)


def judged(found: Mapping[str, metrix.Report], args: Namespace) -> Outcome:
    """The report of one candidate or the table of several, with any verdict."""
    reports = {
        name: dataclasses.replace(report, notes=tuple(map(in_flags, report.notes)))
        for name, report in found.items()
    }
    if len(reports) > 1:
        board = Leaderboard(reports, args.max_drop, args.judge_by)
        return with_verdict(metrix.Comparison(reports), args, str(board), board.outcome)
    (report,) = reports.values()
    if args.max_drop is None:
        return with_verdict(report, args, str(report), None)
    verdict = report.verdict(args.max_drop, args.judge_by)
    text = f"{report}\n\n{verdict}: {printable(verdict.reason)}"
    return with_verdict(report, args, text, verdict)


@contextlib.contextmanager
def _stand_in(
    baseline: Model, others: Sequence[Model], batches: Loader | TextLoader | None, args: Namespace
) -> Iterator[Model]:
    """A temporary record of the baseline, which can then leave memory, or else the baseline."""
    if (
        batches is None
        or isinstance(baseline, Recorded)
        or not _can_record(baseline, batches, args)
    ):
        yield baseline
        return
    check_tokenizers(batches, others)
    with tempfile.TemporaryDirectory(prefix="metrix-") as folder:
        note(f"running {baseline.title}")
        metrix.record(baseline, batches, path := Path(folder, f"baseline{SUFFIX}"), task=args.task)
        _free(baseline)
        yield Recorded(path, baseline.title, original=baseline)


def _can_record(baseline: Model, batches: Loader | TextLoader, args: Namespace) -> bool:
    """Whether a record would hold all that the metrics read, and would not fill the disk."""
    metrics = chosen_metrics(args) or []
    if args.task == "next_token":
        return all(map(sketch_serves, metrics))
    outputs = main_output(baseline(batches.first_inputs()))
    return not metrics and np.ndim(outputs) == 2 and holds_numbers(outputs)


def _one_by_one(
    run: Callable[..., metrix.Comparison], baseline: Model, candidates: Mapping[str, Model]
) -> dict[str, metrix.Report]:
    found: dict[str, metrix.Report] = {}
    for name, model in candidates.items():
        note(f"running {model.title}")
        found |= run(baseline, {name: model})
        _free(model)
    return found


def _free(model: Model) -> None:
    model.close()
    gc.collect()  # A PyTorch module refers to itself.


def _sized(
    args: Namespace, models: Mapping[str, Opened], others: Collection[str] = ()
) -> list[Opened]:
    """The models, with the sizes that --size states."""
    sizes = dict(args.size)
    if unknown := sizes.keys() - {*models, *others}:
        raise InputError(f"--size names {min(unknown)!r}; spell a model as on the command line")
    return [
        dataclasses.replace(it, model=as_model(metrix.with_size(it.model, sizes[text])))
        if text in sizes
        else it
        for text, it in models.items()
    ]


def with_verdict(
    result: metrix.Report | metrix.Comparison, args: Namespace, text: str, verdict: str | None
) -> Outcome:
    """The results with the verdict's exit status. The page is drawn once they are printed."""
    aim = {"max_drop": args.max_drop, "metric": args.judge_by}

    def draw() -> None:
        for path, write in (args.markdown, result.to_markdown), (args.html, result.to_html):
            if path is not None:
                write(path, **aim)
                note(f"wrote {path}")

    return Outcome(text, result.to_json(**aim), _STATUS[verdict], draw)


def _open_candidate(text: str, baseline: Opened, args: Namespace) -> Opened:
    if not text.lower().endswith(".json"):
        return open_model(text)
    with naming_files(args, plan := values.path(text)):
        return Opened(as_model(quant.quantize_model(baseline.model, plan=plan)), [plan], plan)


def _short_names(paths: Sequence[str]) -> list[str]:
    """Each file's name without its folders, unless another file has that name too."""
    names = [Path(text).name for text in paths]
    return [x if x and names.count(x) == 1 else text for text, x in zip(paths, names, strict=True)]
