"""What the commands say on standard error: one line at a time, with control characters escaped."""

import sys
from collections.abc import Iterable
from itertools import islice

from metrix._util.extras import MissingExtraError
from metrix._util.messages import Message, Option, Wording, message_of
from metrix._util.text import printable

# Every other option that a message names belongs to a metric.
_FLAGS = {
    "block_size": "--block-size {value}",
    "embeddings": "--embeddings {value}",
    "ignore": "--ignore",
    "mask": "--mask-key KEY",
    "method": "--method",
    "provider": "--provider {value}",
    "smooth": "--smooth {value}",
    "task": "--task {value}",
    "weights": "--weights {value}",
}


class InputError(ValueError):
    """The command can't use a file or a flag that it was given."""


def note(message: object) -> None:
    """Print `message` as one line, whatever the file names within it hold."""
    line = " ".join(filter(None, map(str.strip, str(message).splitlines())))
    print(f"metrix: {printable(line)}", file=sys.stderr)


def in_flags(message: str) -> str:
    """The message, with the options that it recommends spelled as flags."""
    return "".join(map(_as_flag, Message(message).parts))


def _as_flag(part: str | Option) -> str:
    if not isinstance(part, Option):
        return part.in_shell if isinstance(part, Wording) else part
    placeholder = "OTHER" if part.name == "name" else "VALUE"
    value = placeholder if part.value is None else str(part.value).lower()
    return _FLAGS.get(part.name, f"--metrics NAME:{part.name}={{value}}").format(value=value)


def prefixed(where: object, error: Exception) -> InputError:
    """The error, with the file or the flag that caused it in front."""
    return InputError(Message(f"{where}: ", message_of(error)))


def describe(error: BaseException) -> str:
    """An error or a warning in one sentence. An unexpected error is named by its type."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror[0].lower()}{error.strerror[1:]}"
    if isinstance(error, ValueError | OSError | MissingExtraError | Warning):
        return in_flags(message_of(error))
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def first_few(items: Iterable[object], count: int = 4) -> str:
    shown = [str(item) for item in islice(items, count + 1)]
    return ", ".join(shown[:count] + ["..."] * (len(shown) > count))
