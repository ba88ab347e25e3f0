"""Explains the options that many metrics share once, and adds them to each one's docstring."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

from metrix._core import arguments

Documented = TypeVar("Documented", bound=Callable[..., object])

_OPTIONS = {
    "num_classes": "how many classes there are; None for a binary problem.",
    "class_names": "a name for each class, in the order of their ids. It gives the class count and "
    "names the entries of `result`. Labels and predicted classes may then be those strings. If the "
    "names are integers, such as [1, 2, 3] or [-1, 1], they must be those integers.",
    "average": '"binary" scores class 1. "micro" pools the classes, "macro" is the mean over those '
    'seen in labels or predictions, "weighted" weights them by their labels, and None gives each. '
    'For multilabel decisions, "samples" scores each example and takes the mean. '
    '"auto" is "binary" without `num_classes` and "macro" with it.',
    "multilabel": "whether each of `num_classes` entries of a row is a yes or no of its own.",
    "classes": "the ids or names of the classes to score, such as all but the background. By "
    "default all are scored.",
    "per_picture": "whether to score each picture along the first axis, and take the mean. A class "
    "that is in neither of a picture's maps is left out of its score, and a picture that rightly "
    "has none of the scored classes scores 1.",
    "exact": "whether to keep every row and give the exact value. Memory then grows with the "
    "stream, and the metric cannot be used inside `jit`.",
    "num_outputs": "give an array with a value for each of this many entries of the last axis. By "
    "default, all elements are pooled.",
    "k": "how many of a query's first places count; where it may be None, all do.",
    "empty": 'a query without a relevant item scores 0 ("zero"), or is left out ("skip").',
    "ties": 'for items of equal score, "average" gives the mean over all of their orders, and '
    '"first" ranks them in the order given.',
    "min_relevance": "the least relevance of a relevant item. By default, any above 0 is.",
    "normalize": 'what is done to each string first. "basic" drops letter case, punctuation and '
    'extra spaces in any script. "squad" is the rule of SQuAD, which drops English articles too. '
    "It may also be a function from a string to a string.",
    "segmented": "whether spaces part the words even in scripts that have none, such as Chinese. "
    "Without it, a reference whose pieces are as long as phrases is a bad value.",
    "data_range": "the greatest possible pixel value less the least, such as 1 or 255.",
    "channel_axis": "-1 for pictures shaped (N, H, W, C), 1 for (N, C, H, W), None for (N, H, W).",
    "axis": "the class axis of the scores.",
    "threshold": "the probability above which one score for each row means class 1. Without it, "
    "predictions that are shaped like the labels are class ids.",
    "from_logits": "whether scores are logits, and not probabilities.",
    "one_hot": "whether labels are one-hot along the class axis.",
    "name": "what the value is called.",
    "output_names": "the predictions that `update_dict` picks; by default all.",
    "label_names": "the labels that `update_dict` picks; by default all.",
    "ignore_label": "rows with this label, such as padding, are left out.",
    "on_invalid": 'what reading does after bad values. With "raise", mistakes such as a label out '
    'of range raise `InvalidInputError`, and NaN predictions read NaN with a warning. With "skip", '
    "the value is that of the good rows. It can be changed at any time.",
}
_RAISES = """
Raises:
    TypeError: if an argument is unknown or has the wrong type.
    ValueError: if an argument is out of range, or two contradict each other."""


def documented(public: Documented) -> Documented:
    """Complete a docstring with the shared options that it doesn't explain, so `help` shows all."""
    text, has_raises, raises = inspect.cleandoc(public.__doc__ or "").partition("\n\nRaises:")
    text, has_returns, returns = text.partition("\n\nReturns:")
    taken = arguments.keywords(public.__init__ if isinstance(public, type) else public) or ()  # type: ignore[misc]
    entries = [
        textwrap.fill(f"{name}: {meaning}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, meaning in _OPTIONS.items()
        if name in taken and f"\n    {name}: " not in text
    ]
    heading = [] if "\nArgs:" in text else ["\nArgs:"]
    ending = has_returns + returns + (has_raises + raises or f"\n{_RAISES}")
    public.__doc__ = "\n".join([text, *heading, *entries]) + ending
    return public
