"""Why a row is set aside, and what reading the metric then says."""

import enum
from collections.abc import Callable, Mapping

from metrix._util.messages import warn


class InvalidInputError(ValueError):
    """A metric was read after it had been given values that cannot be right.

    Its message names the metric, each cause, its count of rows and the remedy. The other rows are
    kept, and `on_invalid = "skip"` reads their value.

    >>> import metrix
    >>> metric = metrix.Accuracy()
    >>> metric.update([0, -3], [0, 1])
    >>> metric.get()  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    InvalidInputError: accuracy: 1 row had a label that is out of range or not whole; ...
    >>> metric.on_invalid = "skip"
    >>> metric.get()
    ('accuracy', 1.0)
    """


class Cause(enum.Enum):
    """Each value says what was wrong and what to do about it. Checkpoints store the names."""

    BAD_WEIGHT = "a weight that is negative or not finite; pass finite weights of zero or more"
    BAD_GROUP = "a group id that is out of range or not whole; pass ids from 0 to num_groups - 1"
    BAD_LABEL = (
        "a label that is out of range or not whole; pass labels from 0 to the class count less one "
        "(with one_hot, a single 1 among zeros), give a binary metric num_classes= for more than "
        "two classes, and leave padding out with a mask or ignore_label="
    )
    NON_FINITE_LABEL = (
        "a label that is NaN, infinite or beyond float32's range; leave such rows out with a mask "
        "or ignore_label="
    )
    BAD_CLASS_ID = (
        "a predicted class id that is out of range or not whole; predictions shaped like the "
        "labels are class ids; if they are scores, pass threshold=, and if the labels are one-hot, "
        "pass one_hot=True"
    )
    BAD_PROBABILITY = (
        "a probability outside [0, 1]; if the predictions are logits, pass from_logits=True"
    )
    # Their names where predictions are not classes. One more cause would change the shape of
    # every stored tally.
    BAD_PREDICTION = BAD_CLASS_ID
    TOO_DIM = BAD_PROBABILITY
    TOO_FEW_SAMPLES = BAD_PROBABILITY
    NAN_PREDICTION = "a NaN prediction; the model may have diverged"

    def __init__(self, explanation: str) -> None:
        self.explanation = explanation


def report(name: str, set_aside: Mapping[Cause, int], explain: Callable[[Cause], str]) -> None:
    """Raise for the caller's mistakes. If there are only NaN predictions, warn."""
    text = "".join(
        f"{count:,} {'row' if count == 1 else 'rows'} had {explain(cause)}. "
        for cause, count in set_aside.items()
    )
    text += 'To read the value over the other rows, pass on_invalid="skip".'
    if set(set_aside) != {Cause.NAN_PREDICTION}:
        raise InvalidInputError(f"{name}: {text}")
    warn(f"{name} reads NaN: {text}")
