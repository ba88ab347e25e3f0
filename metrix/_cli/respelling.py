"""Respells the Python keywords in the library's messages as the commands' flags."""

import re
from collections.abc import Callable

# A keyword ends where a word does. Otherwise it is part of a path, such as smooth=0.5/plan.json.
_END = r"(?=[.,;:)]?(?:\s|$))"
# A keyword's value as a message writes it. It is empty where the reader is to choose one.
_VALUE = rf"""("[^"]*"|'[^']*'|[\d.]*\d|True|False|None|){_END}"""
_FLAGS = (
    "activations|block_size|embeddings|ignore|length|max_drop|method|provider|rounding|smooth|"
    "positive|task|weights"
)
_METRIC_OPTIONS = (
    "axis|channel_axis|from_logits|ignore_label|multilabel|num_classes|num_outputs|on_invalid|"
    "one_hot|pooled|threshold"
)


def _flag(match: re.Match[str]) -> str:
    return f"--{match[1].replace('_', '-')} {_bare(match[2])}".rstrip()


def _metric_option(match: re.Match[str]) -> str:
    return f"{match[1]} --metrics NAME:{match[2]}={_bare(match[3]) or 'VALUE'}"


def _bare(value: str) -> str:
    return value.strip("\"'").lower()


# Each pattern with its replacement. Whole phrases come before the keywords within them.
_TABLE: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"from_logits=(False)? (?=says|is for)": "--probabilities ",
    r"give from_logits=True": "give --metrics ce:from_logits=true",
    r'Pass metrics=, such as "mse".*': (
        "Pass --metrics, such as mse, acc:threshold=0.5, acc:one_hot=true or acc:axis=1"
    ),
    r'Pass metrics=, such as "wer".*': "Score such a model from Python",
    r"with key=$": "with --text-key",
    r"with metrix\.with_size": "with --size",
    r"the metric's class_names=\[negative, positive\]": "--positive",
    r"pass as metric=": "give to --judge-by",
    r"another name=": "another --metrics NAME:name=OTHER",
    r"batch's mask=": "batch's --mask-key KEY",
    rf"(?<!\S)symmetric=True{_END}": "--symmetric",
    r"^ignore=(?=['\"])": "",
    r'rounding="(\w+)", with statistics': r"--rounding \1, with --data",
    r"needs stats; get them from collect_statistics.*": "needs statistics; give --data",
    r"needs calibration examples, which only stats.*": "needs examples; give --data",
    r", or batches can be read only once; pass a list of more": "; give more with --data",
    r", and `statistics.counts\(layer\)` counts them": "",
    rf"(?<!\S)({_FLAGS})={_VALUE}": _flag,
    rf"\b(pass|or|needs|metric|metric with) ({_METRIC_OPTIONS})={_VALUE}": _metric_option,
}


def in_flags(message: object) -> str:
    text = str(message)
    for pattern, replacement in _TABLE.items():
        text = re.sub(pattern, replacement, text)
    return text
