"""A traced function as a list of steps, and the interpreter that runs them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from metrix._engine.placement import partitioned_by_compiler
from metrix.accumulators import Accumulator, merge
from metrix.quant._kernels.convolution import Convolution
from metrix.quant._kernels.integer import MAX_TERMS, Dot, Matrices

# The summary of each layer's input, by the layer's name.
Seen: TypeAlias = dict[str, Accumulator]


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a graph. It is `fixed` if it is the same whatever the model's inputs hold.

    A fixed value is either `stored` (the function holds it) or made by `step` from fixed values,
    of which `source` is the largest stored one.
    """

    shape: tuple[int, ...]
    dtype: Any
    sharding: Any = None
    fixed: bool = False
    stored: Any = None
    step: "Step | None" = None
    source: "Value | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def made_by(self, function: Callable[..., Array], *operands: Any) -> Array:
        """This value from a function that says nothing of sharding, as explicit mesh axes need."""
        return partitioned_by_compiler(function, *operands, like=self.sharding)


@dataclasses.dataclass(eq=False)
class Site:
    """A layer in a graph. `iteration` holds its index in each unrolled loop around it."""

    layout: Dot | Convolution
    in_float: Callable[[Array, Array], Array]
    weight: Value
    result: Value
    channels: int
    iteration: tuple[int, ...]
    obstacle: str | None
    name: str = ""

    @property
    def is_watched(self) -> bool:
        return not (self.obstacle or self.overflow)

    @property
    def kind(self) -> str:
        return "linear" if isinstance(self.layout, Dot) else "conv"

    @property
    def overflow(self) -> str | None:
        """Why int32 can't hold this layer's sums, if it can't."""
        if (terms := self.layout.terms) <= MAX_TERMS:
            return None
        return f"it sums {terms} products, and int32 is only safe up to {MAX_TERMS}"

    def matrices(self, weight: Matrices, factors: Matrices | None) -> Matrices:
        """The weight as float32 matrices, with each term multiplied by its channel's factor."""
        plain = self.layout.matrices(weight).astype(jnp.float32, copy=False)
        return plain if factors is None else plain * factors[self.layout.term_channels(), None]


class Watcher(Protocol):
    """Summarizes the inputs of layers."""

    def summary(self, site: Site, x: Array) -> Accumulator: ...

    def empty(self, site: Site) -> Accumulator: ...


@dataclasses.dataclass(eq=False)
class Step:
    """One operation. `remark` says why products in it stay in float.

    If it looks up rows of a stored matrix, that matrix is its `table`.
    """

    run: Callable[["Frame", list[Array]], Sequence[Array]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    bodies: Sequence["Body"] = ()
    site: Site | None = None
    has_effects: bool = False
    remark: str | None = None
    table: Value | None = None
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

    values: dict[Value, Array]
    run_layer: Callable[[Site, Array], Array]
    watcher: Watcher | None = None
    seen: Seen = dataclasses.field(default_factory=dict)

    def read(self, values: Iterable[Value]) -> list[Array]:
        return [self.values.get(value, value.stored) for value in values]

    def call(self, body: Body, arguments: Sequence[Array]) -> tuple[list[Array], Seen]:
        """The outputs of `body`, and what its layers saw."""
        values = self.values | dict(zip(body.inputs, arguments, strict=True))
        inner = Frame(values, self.run_layer, self.watcher)
        for step in body.steps:
            values.update(zip(step.outputs, step.run(inner, inner.read(step.inputs)), strict=True))
        return inner.read(body.outputs), inner.seen

    def layer(self, site: Site, x: Array) -> Array:
        if self.watcher and site.is_watched:
            self.seen[site.name] = partitioned_by_compiler(
                lambda watcher, x: watcher.summary(site, x), self.watcher, x
            )
        return self.run_layer(site, x)

    def nothing_seen(self, bodies: Iterable[Body]) -> Seen:
        """Empty summaries for the layers in `bodies`, if layers are being watched."""
        if not self.watcher:
            return {}
        sites = [site for body in bodies for site in body.sites()]
        return {site.name: self.watcher.empty(site) for site in sites if site.is_watched}


def _ancestors(value: Value) -> set[Value]:
    """A fixed value, and all that it is made from."""
    found, pending = {value}, [value]
    while pending:
        if step := pending.pop().step:
            pending += set(step.inputs) - found
            found.update(step.inputs)
    return found


def stored_behind(value: Value) -> list[Value]:
    """The stored arrays that a fixed value is made from."""
    return [each for each in _ancestors(value) if each.source is each]


def constant(value: Value, stored: Mapping[Value, Array] | None = None) -> Array:
    """Compute a fixed value, from the function's own arrays or from those in `stored`."""
    steps = sorted({each.step for each in _ancestors(value) if each.step}, key=lambda s: s.order)
    (result,), _ = Frame(dict(stored or {}), _no_layer).call(Body([], steps, [value]), [])
    return result


def _no_layer(site: Site, x: Array) -> Array:
    raise AssertionError("a layer's result is never fixed")


def run_scan(
    body: Body, num_carried: int, options: Mapping[str, Any], frame: Frame, inputs: list[Array]
) -> list[Array]:
    """Run a `lax.scan` that also carries the summaries of its layers' inputs."""

    def iterate(state: tuple[list[Array], Seen], slices: list[Array]) -> tuple[Any, list[Array]]:
        outputs, seen = frame.call(body, state[0] + slices)
        return (outputs[:num_carried], merge(state[1], seen)), outputs[num_carried:]

    start = inputs[:num_carried], frame.nothing_seen([body])
    (carried, seen), stacks = lax.scan(iterate, start, inputs[num_carried:], **options)
    frame.seen |= seen
    return [*carried, *stacks]


def run_cond(branches: list[Body], frame: Frame, inputs: list[Array]) -> list[Array]:
    """Run one branch. The layers of the others get empty summaries."""

    def take(branch: Body) -> tuple[list[Array], Seen]:
        outputs, seen = frame.call(branch, [])
        return outputs, frame.nothing_seen(branches) | seen

    outputs, seen = lax.switch(inputs[0], [functools.partial(take, each) for each in branches])
    frame.seen |= seen
    return list(outputs)


def run_while(test: Body, body: Body, frame: Frame, inputs: list[Array]) -> list[Array]:
    """Run a `lax.while_loop` with its test inside its body, since the test may hold layers."""

    def iterate(state: tuple[Array, list[Array], Seen]) -> tuple[Array, list[Array], Seen]:
        going, before, so_far = state
        after, seen = frame.call(body, before)
        if going.ndim:  # Under vmap, examples finish at different times.
            after = [_where(going, new, old) for new, old in zip(after, before, strict=True)]
        (going,), tested = frame.call(test, after)
        return going, after, merge(so_far, seen | tested)

    (going,), tested = frame.call(test, inputs)
    start = jnp.asarray(going), inputs, frame.nothing_seen([body]) | tested
    _, outputs, seen = lax.while_loop(lambda state: state[0].any(), iterate, start)
    frame.seen |= seen
    return outputs


def _where(going: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
