"""What a command prints, and its exit status."""

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import NamedTuple

import metrix
from metrix._cli.messages import note
from metrix._scoring.report import jsonable

_STATUS = {"pass": 0, "inconclusive": 3, "fail": 1}


class Outcome(NamedTuple):
    """What a command prints, as text and as JSON, and its exit status."""

    text: str
    json: str
    status: int = 0


def with_verdict(result: metrix.Report | metrix.Comparison, args: Namespace, text: str) -> Outcome:
    """Write the page, and give the status of the best verdict."""
    max_drop, metric = args.max_drop, args.judge_by
    if args.html is not None:
        result.to_html(args.html, max_drop=max_drop, metric=metric)
        note(f"wrote {args.html}")
    verdicts = []
    if max_drop is not None:
        table = result if isinstance(result, metrix.Comparison) else metrix.Comparison({"": result})
        verdicts = list(table._verdicts(max_drop, metric).values())
    status = next((status for outcome, status in _STATUS.items() if outcome in verdicts), 0)
    return Outcome(text, result.to_json(max_drop=max_drop, metric=metric), status)


def as_json(command: str, fields: Mapping[str, object], **more: object) -> str:
    content = {"format": f"metrix.{command}", "version": 1, **fields, **more}
    return json.dumps(jsonable(content), indent=2, allow_nan=False)
