"""The `metrix` command."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from metrix._cli.messages import describe, note
from metrix._cli.remedies import in_flags

BAD_INPUT, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    from metrix._cli import commands, flags

    try:
        args = flags.parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if args.command == "demo":
            from metrix._cli import demo

            demo.run()
            return 0
        # What a user's model prints must not land among the results.
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_: note(f"warning: {in_flags(message)}")
            outcome = getattr(commands, args.command)(args)
        _show(outcome.json if args.json else outcome.text)
    except KeyboardInterrupt:
        note("interrupted")
        return INTERRUPTED
    # Left to Python, a crash would exit with 1 and a model's sys.exit() with 0: both are verdicts.
    except (Exception, SystemExit) as error:
        if getattr(args, "traceback", False):
            traceback.print_exc()
        note(f"error: {in_flags(describe(error))}")
        return BAD_INPUT
    return int(outcome.status)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader has seen enough. Python would try again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
