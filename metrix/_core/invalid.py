"""What reading says about rows that were set aside."""

from collections.abc import Mapping

from metrix._util.messages import warn
from metrix.inputs._causes import Cause

_SKIP = 'To read the value over the other rows, set on_invalid = "skip".'


class InvalidInputError(ValueError):
    """A metric was read after it had been given values that cannot be right."""


def report(name: str, set_aside: Mapping[Cause, int]) -> None:
    """Raise for the caller's mistakes. If there are only NaN predictions, warn."""
    sentences = [
        f"{count:,} {'row' if count == 1 else 'rows'} had {cause.fault}; {cause.remedy}."
        for cause, count in set_aside.items()
    ]
    if set(set_aside) != {Cause.NAN_PREDICTION}:
        raise InvalidInputError(f"{name}: {' '.join(sentences)} {_SKIP}")
    warn(f"{name} reads NaN: {sentences[0]} {_SKIP}")
