"""The inputs that exporters give a language model for generating, which scoring can make up."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metrix._models.base import Input

is_past = re.compile(r"past(_key_values)?([._]|$)").match
_OTHERS = ("position_ids", "use_cache_branch")


def marked(inputs: Sequence[Input], has_logits_by_token: bool) -> tuple[Input, ...]:
    """The inputs, with those that can be made up no longer needed."""
    names = [each.name for each in inputs]
    if "input_ids" not in names or not (has_logits_by_token or any(map(is_past, names))):
        return tuple(inputs)
    return tuple(
        dataclasses.replace(each, has_default=True, is_made_up=True)
        if not each.has_default and (each.name in _OTHERS or is_past(each.name))
        else each
        for each in inputs
    )


def made_up(inputs: Sequence[Input], feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `feeds` lack: each token's position in its text, and a past of no tokens."""
    found = {}
    for each in (each for each in inputs if each.is_made_up and each.name not in feeds):
        ids = feeds["input_ids"]
        if each.name == "position_ids":
            is_text = feeds.get("attention_mask", np.ones_like(ids)) != 0
            found[each.name] = (is_text.cumsum(axis=1) - is_text).astype(each.dtype)
        else:
            # The first open axis is the batch's, and any other is the past's.
            sizes = iter([len(ids)])
            shape = [size or next(sizes, 0) for size in each.shape or ()]
            found[each.name] = np.zeros(shape, each.dtype)
    return found
