"""Errors and warnings that say which option would help, as data and not only as text."""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple, Self

_PACKAGE = Path(__file__).parents[1]


class Option(NamedTuple):
    """A keyword argument that a message recommends. Without a value, the reader chooses one."""

    name: str
    value: str | float | None = None

    def __str__(self) -> str:
        value = f'"{self.value}"' if isinstance(self.value, str) else self.value
        return f"{self.name}={'' if value is None else value}"


class Wording(str):
    """A part of a message that has other words on the command line, where Python's don't apply."""

    in_shell: str

    def __new__(cls, in_python: str, in_shell: str = "") -> Self:
        wording = super().__new__(cls, in_python)
        wording.in_shell = in_shell
        return wording


class Message(str):
    """The text of an error or a warning, which remembers the options that it names.

    It reads as Python's keyword arguments. The command line spells its `parts` as flags instead.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *pieces: str | Option) -> Self:
        message = super().__new__(cls, "".join(map(str, pieces)))
        message.parts = tuple(
            part
            for piece in pieces
            for part in (piece.parts if isinstance(piece, Message) else [piece])
        )
        return message


def message_of(error: BaseException) -> str:
    """The text of an error. Unlike `str(error)`, it is still a `Message` if it was one."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` at the line that called into metrix."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _PACKAGE in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
