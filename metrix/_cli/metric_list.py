"""Reads `--metrics`: names with options, as in `acc,top3,f1:num_classes=10:average=macro`."""

import json
import re
from collections.abc import Sequence
from typing import Any

import metrix
from metrix._cli.messages import InputError

# A comma within brackets belongs to an option's list.
_ITEM = re.compile(r"(?:\[[^\]]*\]|[^\s,;])+")
_WORDS = {"true": True, "false": False, "none": None}


def read_metrics(texts: Sequence[str] | None) -> list[Any] | None:
    """The metrics that `texts` name, or None for the defaults."""
    if texts is None:
        return None
    if not (items := _ITEM.findall(" ".join(texts))):
        raise InputError("--metrics names no metric; try --metrics acc,top5")
    return [_metric(item) for item in items]


def _metric(item: str) -> Any:
    name, *pairs = item.split(":")
    options = {}
    if top := re.fullmatch(r"top[-_]?(\d{1,9})", name, re.IGNORECASE):
        name, options = "top_k_accuracy", {"top_k": int(top[1])}
    for key, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or "=" in name:
            raise InputError(f"--metrics {item}: write options as in ce:from_logits=true")
        options[key.replace("-", "_")] = _value(text)
    try:
        return metrix.create(name, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"--metrics {item}: {error}") from None


def _value(text: str) -> Any:
    for read in (int, float, json.loads):
        try:
            return read(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)
