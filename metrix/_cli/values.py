"""Reads the values of flags."""

import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path

import metrix
from metrix._cli.data.pictures import MAX_SIDE
from metrix._cli.output import InputError, prefixed
from metrix._scoring.saved.choices import KnownClasses, metric_for

# A comma within brackets belongs to an option's list.
_ITEM = re.compile(r"(?:\[[^\]]*\]|[^\s,;])+")
_WORDS = {"true": True, "false": False, "none": None}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("expected a path, but got nothing")
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def whole(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\s*[-+]?\d(_?\d){0,18}\s*", text) or int(text) < least:
            raise ArgumentTypeError(f"expected a whole number from {least} up, but got {text!r}")
        if int(text) > most:
            raise ArgumentTypeError(f"the limit is {most}, but got {text}")
        return int(text)

    return read


def drop(text: str) -> float | str:
    """A number, or a percentage as it was typed."""
    if not 0 <= (value := _number(text.strip().removesuffix("%"))) < math.inf:
        raise ArgumentTypeError(
            f"expected a number from 0 up, in the metric's units, but got {text!r}; "
            "one point of accuracy is 0.01, and 1% is a hundredth of the baseline's value"
        )
    return f"{value:g}%" if "%" in text else value


def shape(text: str) -> tuple[int, ...]:
    """Sizes such as 3x224x224 or 3,224,224."""
    sizes = re.split(r"\s*[xX,\u00d7]\s*|\s+", text.strip("()[], "))
    return tuple(map(whole(1), sizes))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    return name, shape(sizes)


def image_size(text: str) -> tuple[int, int]:
    sizes = shape(text)
    if len(sizes) > 2 or max(sizes) > MAX_SIDE:
        raise ArgumentTypeError(f"expected SIDE or HEIGHTxWIDTH up to {MAX_SIDE}, but got {text!r}")
    return sizes[0], sizes[-1]


def per_channel(kind: str) -> Callable[[str], tuple[float, ...]]:
    """Reads a "mean" or a "std" of pixels that run from 0 to 1."""

    def read(text: str) -> tuple[float, ...]:
        if text.lower() == "imagenet":
            return _IMAGENET[kind]
        values = tuple(map(_number, re.split(r"\s*[,;]\s*|\s+", text.strip("()[] "))))
        if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
            raise ArgumentTypeError(
                f"expected one number, three as in 0.485,0.456,0.406, or 'imagenet'; got {text!r}"
            )
        if max(values) > 1:
            scaled = ",".join(f"{value / 255:.4g}" for value in values)
            raise ArgumentTypeError(
                f"pixels run from 0 to 1; if {text} is for 0 to 255, write {scaled}, "
                "and divide both mean and deviation by 255"
            )
        if kind == "std" and min(values) < 1e-6:
            raise ArgumentTypeError(f"a deviation must be above 0, but got {text!r}")
        return values

    return read


def metrics(
    texts: Sequence[str] | None, classes: KnownClasses | None = None
) -> list[metrix.EvalMetric] | None:
    """Names with options, as in `acc,top3,f1:num_classes=10`. None stands for the defaults."""
    if texts is None:
        return None
    if not (items := _ITEM.findall(" ".join(texts))):
        raise InputError("--metrics names no metric; try --metrics acc,top5")
    return [_metric(item, classes) for item in items]


def metric_names(texts: Sequence[str]) -> list[str]:
    return [item.partition(":")[0] for item in _ITEM.findall(" ".join(texts))]


def _metric(item: str, classes: KnownClasses | None) -> metrix.EvalMetric:
    name, *pairs = item.split(":")
    options: dict[str, object] = {}
    for key, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or "=" in name:
            raise InputError(f"--metrics {item}: write options as in ce:from_logits=true")
        options[key.replace("-", "_")] = _value(text)
    try:
        return metric_for(name, options, classes)
    except (TypeError, ValueError) as error:
        raise prefixed(f"--metrics {item}", error) from None


def _value(text: str) -> object:
    for read in (int, float, json.loads):
        try:
            return read(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def task(text: str) -> str:
    return text.lower().replace("-", "_")


def strength(text: str) -> float | str:
    """SmoothQuant's strength, or "none"."""
    return "none" if text.lower() == "none" else float(text)


def named_size(text: str) -> tuple[str, int]:
    """A model's name and its bytes, as in "small.onnx=92MB"."""
    match = re.fullmatch(r"(.+)=\s*(\d+\.?\d*)\s*([kmg]?)(i?)b?", text.strip(), re.IGNORECASE)
    if match is None or not float(match[2]):
        raise ArgumentTypeError(f"{text!r} is no MODEL=SIZE, as in nets:small=92.5MB")
    unit = (1024 if match[4] else 1000) ** "bkmg".index(match[3].lower() or "b")
    return match[1], math.ceil(float(match[2]) * unit)


def condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is no COLUMN=VALUE, as in filter=strict-match")
    return column, value.strip()
