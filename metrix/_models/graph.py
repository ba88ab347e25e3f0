"""A traced function as a list of steps, in which layers can be found and swapped."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jax import Array

from metrix._kernels.convolution import Convolution
from metrix._kernels.integer import Dot
from metrix._models.activations import Activations

Seen: TypeAlias = dict[str, Activations]


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a graph. It is `fixed` if it is the same whatever the model's inputs hold.

    A fixed value is either `stored` (the function holds it) or made by `step` from fixed values,
    of which `source` is the largest stored one.
    """

    shape: tuple[int, ...]
    dtype: Any
    fixed: bool = False
    stored: Any = None
    step: "Step | None" = None
    source: "Value | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Site:
    """A place where an input meets a weight. `iteration` counts the unrolled loops around it."""

    layout: Dot | Convolution
    in_float: Callable[[Array, Array], Array]
    weight: Value
    result: Value
    channels: int
    iteration: tuple[int, ...]
    obstacle: str | None
    name: str = ""

    @property
    def kind(self) -> str:
        return "linear" if isinstance(self.layout, Dot) else "conv"


@dataclasses.dataclass(eq=False)
class Step:
    """One operation. `remark` says why products in it stay in float."""

    run: Callable[["Frame", list[Any]], Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    bodies: Sequence["Body"] = ()
    site: Site | None = None
    has_effects: bool = False
    remark: str | None = None
    order: int = dataclasses.field(default_factory=itertools.count().__next__)


@dataclasses.dataclass(eq=False)
class Body:
    """A function. Its steps may also read the values of the bodies around it."""

    inputs: Sequence[Value]
    steps: list[Step]
    outputs: Sequence[Value]

    def walk(self) -> Iterator[Step]:
        """Every step, at any depth, in order of execution."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.walk()

    def sites(self) -> list[Site]:
        return [step.site for step in self.walk() if step.site]

    def prune(self, needed: dict[Value, None]) -> None:
        """Drop the steps that nothing depends on, and add what the others read to `needed`."""
        needed.update(dict.fromkeys(self.outputs))
        live = []
        for step in reversed(self.steps):
            if step.has_effects or any(value in needed for value in step.outputs):
                live.append(step)
                needed.update(dict.fromkeys(step.inputs))
                for body in step.bodies:
                    body.prune(needed)
        self.steps = live[::-1]


@dataclasses.dataclass
class Frame:
    """One run of a body: its values so far, how to run a layer, and how to watch one."""

    values: dict[Value, Any]
    run_layer: Callable[[Site, Array], Array]
    watch: Callable[[Site, Array], Activations] | None = None
    seen: Seen = dataclasses.field(default_factory=dict)

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self.values.get(value, value.stored) for value in values]

    def call(self, body: Body, arguments: Sequence[Any]) -> tuple[list[Any], Seen]:
        """The outputs of `body`, and what its layers saw."""
        values = self.values | dict(zip(body.inputs, arguments, strict=True))
        inner = Frame(values, self.run_layer, self.watch)
        for step in body.steps:
            values.update(zip(step.outputs, step.run(inner, inner.read(step.inputs)), strict=True))
        return inner.read(body.outputs), inner.seen

    def layer(self, site: Site, x: Array) -> Array:
        if self.watch and not site.obstacle:
            self.seen[site.name] = self.watch(site, x)
        return self.run_layer(site, x)

    def nothing_seen(self, bodies: Iterable[Body]) -> Seen:
        """Empty summaries for the layers in `bodies`, if layers are being watched."""
        sites = [site for body in bodies for site in body.sites()] if self.watch else []
        return {site.name: Activations.empty(site.channels) for site in sites if not site.obstacle}


def ancestors(value: Value) -> set[Value]:
    """A fixed value, and all that it is made from."""
    found, pending = {value}, [value]
    while pending:
        if step := pending.pop().step:
            pending += set(step.inputs) - found
            found.update(step.inputs)
    return found


def constant(value: Value) -> Any:
    """Compute a fixed value."""
    steps = sorted({each.step for each in ancestors(value) if each.step}, key=lambda s: s.order)
    (result,), _ = Frame({}, _no_layer).call(Body([], steps, [value]), [])
    return result


def _no_layer(site: Site, x: Array) -> Array:
    raise AssertionError("a layer's result is never fixed")
