"""Matches the names and layers that users bring to a model's own."""

import dataclasses
import difflib
import fnmatch
import math
from collections.abc import Iterable, Mapping, Sequence

from metrix._models import ModelInputs
from metrix._util.text import listing
from metrix.quant._layers import Layer


class OtherModelError(ValueError):
    """Statistics or a plan were made for a model with other layers or other weights."""


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """What statistics and plans remember of their model, by which they know it again.

    Attributes:
        layers: its layers, in order of execution.
        parameters: its other arrays, such as its biases, if what was recorded depends on them.
        inputs: the shapes of one batch, with which a JAX model's layers can be found without data.
    """

    layers: tuple[Layer, ...]
    parameters: tuple[Layer, ...] = dataclasses.field(default=(), compare=False)
    inputs: ModelInputs = dataclasses.field(default=None, compare=False)

    def difference(self, other: "ModelRecord") -> str | None:
        """How `other` differs. Only shared parameters count, since a batch may not reach all."""
        mine, theirs = ({(it.name, it.shape): it for it in x.parameters} for x in (self, other))
        shared = ([each[key] for key in theirs if key in mine] for each in (mine, theirs))
        return difference(self.layers, other.layers) or difference(*shared)


def suggestion(wanted: str, names: Sequence[str]) -> str:
    """The end of a message about a name that is not among `names`."""
    part = wanted.strip("*").lower()
    near = difflib.get_close_matches(wanted, names)
    near += [name for name in names if part in name.lower() and name not in near]
    return f"did you mean {listing(near)}?" if near else f"there are {listing(names)}"


def select(layers: Sequence[Layer], patterns: Sequence[str]) -> dict[str, str]:
    """Each layer that a name, a type or a glob picks out, with the first pattern that does."""
    names = [layer.name for layer in layers]
    chosen: dict[str, str] = {}
    for pattern in patterns:
        found = (
            [name for name in names if name == pattern]
            or [layer.name for layer in layers if layer.kind == pattern]
            or [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        )
        if not found:
            kinds = sorted({layer.kind for layer in layers} - set(names))
            fault = f"{pattern!r} matches no layer; {suggestion(pattern, names + kinds)}"
            raise ValueError(f"ignore={fault}")
        chosen = dict.fromkeys(found, pattern) | chosen
    return chosen


def difference(recorded: Sequence[Layer], actual: Sequence[Layer]) -> str | None:
    """How a model's layers differ from those on record; None if they don't."""
    before, now = ({layer.name: layer for layer in layers} for layers in (recorded, actual))
    if gone := [name for name in before if name not in now]:
        has = f" (it has {listing(now)})" if now else ""
        return f"this one lacks {listing(gone)}{has}"
    if new := [name for name in now if name not in before]:
        return f"this one also has {listing(new)}"
    if changed := [name for name in now if not now[name].matches(before[name])]:
        return f"this one has other weights in {listing(changed)}"
    return None


def sample_difference(samples: Mapping[str, Sequence[float]], now: Iterable[Layer]) -> str | None:
    """How a model's arrays differ from the values sampled from another's; None if they don't.

    A weights file of version 1 has these in place of fingerprints. They may be off by as much as
    rounding to bfloat16 can make them.
    """

    def is_close(old: Sequence[float], new: Sequence[float]) -> bool:
        return len(old) == len(new) and math.dist(old, new) <= 2**-8 * math.hypot(*old)

    changed = [it.name for it in now if not is_close(samples.get(it.name, it.sample), it.sample)]
    return f"this one has other weights in {listing(changed)}" if changed else None
