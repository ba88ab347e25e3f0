"""What the commands print: results, and on standard error, notes of one line each."""

import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import NamedTuple

from metrix._cli.respelling import in_flags
from metrix._scoring.report.report import json_text
from metrix._util.extras import MissingExtraError
from metrix._util.text import printable


class InputError(ValueError):
    """The command can't use a file or a flag that it was given."""


class Outcome(NamedTuple):
    """What a command prints, as text and as JSON, its exit status, and slow work to do then."""

    text: str
    json: str
    status: int = 0
    afterwards: Callable[[], None] = lambda: None


def as_json(command: str, fields: Mapping[str, object], **more: object) -> str:
    return json_text({"format": f"metrix.{command}", "version": 1, **fields, **more})


def note(message: object) -> None:
    """Print `message` as one line, whatever the file names within it hold."""
    line = " ".join(filter(None, map(str.strip, str(message).splitlines())))
    print(f"metrix: {printable(line)}", file=sys.stderr)


def prefixed(where: object, error: Exception) -> InputError:
    """The error, with the file or the flag that caused it in front."""
    return InputError(f"{where}: {in_flags(error)}")


def describe(error: BaseException) -> str:
    """An error or a warning in one sentence. An unexpected error is named by its type."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror[0].lower()}{error.strerror[1:]}"
    if isinstance(error, ValueError | OSError | MissingExtraError | Warning):
        return in_flags(error) if _is_the_librarys(error) else str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def _is_the_librarys(error: BaseException) -> bool:
    """Whether it speaks of metrix's keywords. Those in a model's own error are no flags."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:  # It is a warning.
        return isinstance(error, RuntimeWarning)
    return bool(re.match(r"metrix\.(?!_cli)", frames[-1].f_globals.get("__name__", "")))
