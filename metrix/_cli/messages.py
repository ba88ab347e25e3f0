"""What the commands say on standard error: one line at a time, with control characters escaped."""

import sys
from collections.abc import Iterable
from itertools import islice

from metrix._util.extras import MissingExtraError
from metrix._util.text import printable


class InputError(ValueError):
    """The command can't use a file or a flag that it was given."""


def note(message: object) -> None:
    """Print `message` as one line, whatever the file names within it hold."""
    line = " ".join(filter(None, map(str.strip, str(message).splitlines())))
    print(f"metrix: {printable(line)}", file=sys.stderr)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror[0].lower()}{error.strerror[1:]}"
    if isinstance(error, ValueError | OSError | MissingExtraError):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def first_few(items: Iterable[object], count: int = 4) -> str:
    shown = [str(item) for item in islice(items, count + 1)]
    return ", ".join(shown[:count] + ["..."] * (len(shown) > count))
