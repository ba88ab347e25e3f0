"""Runs one command, and turns whatever stops it into a line and an exit status."""

import contextlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from metrix._cli import flags
from metrix._cli.commands import demo, evaluating, judging, quantizing
from metrix._cli.output import describe, note
from metrix._util import progress

BAD_INPUT, INTERRUPTED = 2, 130
_MODULES = {"calibrate": quantizing, "quantize": quantizing, "evaluate": evaluating}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    try:
        args = flags.parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if args.command == "demo":
            demo.run()
            return 0
        module = _MODULES.get(args.command, judging)
        with _stopping_cleanly(), _results_kept_apart():
            outcome = getattr(module, args.command)(args)
        _show(outcome.json if args.json else outcome.text)
        with _results_kept_apart():
            outcome.afterwards()
    except KeyboardInterrupt:
        note("interrupted")
        return INTERRUPTED
    # Python would exit with 1 after a crash and 0 after a model's sys.exit(), which mean verdicts.
    except (Exception, SystemExit) as error:
        if getattr(args, "traceback", False):
            traceback.print_exc()
        note(f"error: {describe(error)}")
        return BAD_INPUT
    return int(outcome.status)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Take a job runner's SIGTERM as Ctrl-C, so that temporary files are removed."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # Only the main thread may handle signals.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


@contextlib.contextmanager
def _results_kept_apart() -> Iterator[None]:
    """Warnings, progress, and whatever a user's model prints, must not land among the results."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr), progress.shown():
        warnings.showwarning = _show_warning
        yield


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    note(f"warning: {describe(message)}")


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader has closed the pipe, and Python would flush it on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
