"""Rewords the library's remedies, which name Python's arguments, in terms of flags."""

import re

# Only metrics' own options, since a user's model may raise errors that name its arguments.
_OPTION = re.compile(r"\bpass (axis|from_logits|multilabel|num_classes|one_hot|threshold)=(\w*)")
_PHRASES = {
    'on_invalid="skip"': "--metrics NAME:on_invalid=skip",
    "metric num_classes= for": "metric :num_classes=N for",
    "a mask or ignore_label=": "--metrics NAME:ignore_label=VALUE",
    "give one another name=": "give one another, as in --metrics NAME:name=OTHER",
    'Pass metrics=, such as "mse"': "Pass --metrics, such as mse",
    "Accuracy(threshold=0.5), Accuracy(one_hot=True) or Accuracy(axis=1)": (
        "acc:threshold=0.5, acc:one_hot=true or acc:axis=1"
    ),
    "pass as metric= one": "start --metrics with one",
    ", or batches can be read only once; pass a list of more": "; give more with --data",
    ", and `statistics.counts(layer)` counts them": "",
}


def in_flags(message: object) -> str:
    text = _OPTION.sub(_as_flag, str(message))
    for python, shell in _PHRASES.items():
        text = text.replace(python, shell)
    return text


def _as_flag(option: re.Match[str]) -> str:
    return f"pass --metrics NAME:{option[1]}={option[2].lower() or 'VALUE'}"
