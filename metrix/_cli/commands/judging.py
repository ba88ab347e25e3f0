"""The commands `score` and `compare`."""

import dataclasses
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import metrix
from metrix import quant
from metrix._cli import values
from metrix._cli.commands.checks import chosen_metrics, naming_files, open_batches
from metrix._cli.commands.models import Opened, open_model
from metrix._cli.output import InputError, Outcome, as_json, note
from metrix._cli.respelling import in_flags
from metrix._models import as_model
from metrix._scoring.report.leaderboard import Leaderboard
from metrix._util.text import printable

_STATUS = {None: 0, "pass": 0, "inconclusive": 3, "fail": 1}


def score(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), chosen_metrics(args)
    batches = open_batches(args, [opened], needs_labels=not args.random_input)
    with naming_files(args):
        result = metrix.score(opened.model, batches, metrics, task=args.task)
    result = dataclasses.replace(result, notes=tuple(map(in_flags, result.notes)))
    return Outcome(str(result), as_json("score", vars(result)))


def compare(args: Namespace) -> Outcome:
    baseline, metrics = open_model(args.baseline), chosen_metrics(args)
    if repeated := [text for text in args.candidate if args.candidate.count(text) > 1]:
        raise InputError(f"{repeated[0]} is given twice as a candidate")
    names = _short_names(args.candidate)
    candidates = {names[text]: _open_candidate(text, baseline, args) for text in args.candidate}
    batches = open_batches(args, [baseline, *candidates.values()], outputs=[args.html])
    with naming_files(args):
        found = metrix.compare(
            baseline.model,
            {name: each.model for name, each in candidates.items()},
            batches,
            metrics,
            from_logits=False if args.probabilities else None,
            provider=args.provider,
            task=args.task,
        )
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


def with_verdict(
    result: metrix.Report | metrix.Comparison, args: Namespace, text: str, verdict: str | None
) -> Outcome:
    """The results with the verdict's exit status. The page is drawn once they are printed."""
    aim = {"max_drop": args.max_drop, "metric": args.judge_by}

    def draw() -> None:
        if args.html is not None:
            result.to_html(args.html, **aim)
            note(f"wrote {args.html}")

    return Outcome(text, result.to_json(**aim), _STATUS[verdict], draw)


def _open_candidate(text: str, baseline: Opened, args: Namespace) -> Opened:
    if not text.lower().endswith(".json"):
        return open_model(text)
    with naming_files(args, plan := values.path(text)):
        return Opened(as_model(quant.quantize_model(baseline.model, plan=plan)), [plan], plan)


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Each file's name without its folders, unless another file has that name too."""
    names = [Path(text).name for text in paths]
    return {text: x if names.count(x) == 1 else text for text, x in zip(paths, names, strict=True)}
