"""Turns a jaxpr into a graph: opens calls, loops and branches, and follows fixed values."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from metrix._models.jaxprs import CALLS, array_key, inner_jaxprs, open_jaxpr
from metrix.quant._jax.graph import Body, Step, Value, run_cond, run_scan, run_while
from metrix.quant._jax.sites import find_site, find_table, is_product

_MAX_UNROLLED = 256
_NO_WEIGHT = "products without a fixed weight, as in attention or resizing"


def to_graph(jaxpr: Any) -> Body:
    return _Builder().body(jaxpr, [], [_like(var) for var in open_jaxpr(jaxpr).invars])


@dataclasses.dataclass
class _Builder:
    stored: dict[Hashable, Value] = dataclasses.field(default_factory=dict)
    iteration: tuple[int, ...] = ()
    steps: list[Step] = dataclasses.field(default_factory=list)

    def body(self, jaxpr: Any, outer: Sequence[Value], inputs: Sequence[Value]) -> Body:
        """`jaxpr` as a body of its own, whose first arguments are values from outside."""
        inner = _Builder(self.stored, self.iteration)
        outputs = inner.inline(jaxpr, [*outer, *inputs])
        return Body(inputs, inner.steps, outputs)

    def inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self._store(var, array)

        def read(var: Any) -> Value:
            return self._store(var, var.val) if isinstance(var, Literal) else values[var]

        for equation in jaxpr.eqns:
            outputs = self._add(equation, [read(var) for var in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _store(self, var: Any, array: Any) -> Value:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "the model's weights are being traced, but they must be at hand to be quantized "
                "once; quantize the model outside jit, vmap and grad, and call the result inside"
            )
        value, key = _like(var), array_key(array)
        original = self.stored.get(array_key(array, transposed=True))
        if original and key not in self.stored:
            # NumPy transposes a tied weight before JAX sees it, so that step is put back.
            self._plain(lambda matrix: [jnp.transpose(matrix)], [original], [value])
            return value
        value.fixed, value.stored = True, array
        if not value.shape:
            return value
        value.source = value
        return self.stored.setdefault(key, value)

    def _add(self, equation: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        if name in CALLS:
            return self.inline(inner_jaxprs(equation)[0], inputs)
        outputs = [_like(var) for var in equation.outvars]
        bind = functools.partial(_bind, equation)
        if all(value.fixed for value in inputs) or not _has_products(equation):
            table = find_table(equation, inputs)
            self._plain(bind, inputs, outputs, has_effects=bool(equation.effects), table=table)
        elif name == "scan":
            return self._scan(equation, inputs, outputs)
        elif name == "while":
            self._while(equation, inputs, outputs)
        elif name == "cond":
            branches = [self.body(each, inputs[1:], []) for each in equation.params["branches"]]
            run = functools.partial(run_cond, branches)
            self._nested(equation, Step(run, inputs[:1], outputs, branches))
        elif not is_product(equation):
            remark = f"uses of {name}, with all the products inside"
            self._plain(bind, inputs, outputs, has_effects=bool(equation.effects), remark=remark)
        elif found := find_site(equation, inputs, outputs[0], bind, self.iteration):
            site, x = found
            self.steps.append(
                Step(lambda frame, xs: [frame.layer(site, xs[0])], [x], outputs, site=site)
            )
        else:
            self._plain(bind, inputs, outputs, remark=_NO_WEIGHT)
        return outputs

    def _plain(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        **details: Any,
    ) -> None:
        step = Step(lambda _, arrays: function(*arrays), inputs, outputs, **details)
        self.steps.append(step)
        if not step.has_effects and all(value.fixed for value in inputs):
            sources = [value.source for value in inputs if value.source]
            source = max(sources, key=lambda value: value.size, default=None)
            for value in outputs:
                value.fixed, value.step, value.source = True, step, source

    def _nested(self, equation: JaxprEqn, step: Step) -> None:
        step.has_effects = bool(equation.effects)
        self.steps.append(step)

    def _while(self, equation: JaxprEqn, inputs: list[Value], outputs: list[Value]) -> None:
        options = equation.params
        split, end = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        carried = [_like(var) for var in equation.outvars]
        test = self.body(options["cond_jaxpr"], inputs[:split], carried)
        body = self.body(options["body_jaxpr"], inputs[split:end], carried)
        run = functools.partial(run_while, test, body)
        self._nested(equation, Step(run, inputs[end:], outputs, [test, body]))

    def _scan(
        self, equation: JaxprEqn, inputs: list[Value], outputs: list[Value]
    ) -> Sequence[Value]:
        """Keep a scan over time as a loop, and unroll a scan over stacked layers.

        Unrolling gives each of those layers its own name, range and precision.
        """
        loop = _Scan.of(equation, inputs)
        fresh = [_like(var) for var in open_jaxpr(loop.jaxpr).invars[len(loop.shared) :]]
        body = self.body(loop.jaxpr, loop.shared, fresh)
        if 0 < equation.params["length"] <= _MAX_UNROLLED and self._hides_layers(loop, body):
            return self._unroll(
                loop, equation.params["length"], equation.params["reverse"], outputs
            )
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        run = functools.partial(run_scan, body, len(loop.carried), options)
        self._nested(equation, Step(run, loop.carried + loop.stacks, outputs, [body]))
        return outputs

    def _hides_layers(self, loop: "_Scan", body: Body) -> bool:
        """Whether knowing the iteration would give a weight to products that have none."""
        if not any(step.remark == _NO_WEIGHT for step in body.walk()):
            return False
        slices = [_Builder().slice(stack, 0) for stack in loop.stacks]
        carried = loop.carried
        while True:  # This ends when only carried values such as counters are still fixed.
            probe = self.body(loop.jaxpr, loop.shared, carried + slices)
            pairs = list(zip(carried, probe.outputs, strict=False))
            if all(new.fixed or not old.fixed for old, new in pairs):
                return len(probe.sites()) > len(body.sites())
            carried = [old if new.fixed else new for old, new in pairs]

    def _unroll(
        self, loop: "_Scan", length: int, reverse: bool, outputs: list[Value]
    ) -> Sequence[Value]:
        carried, results = loop.carried, {}
        for index in range(length)[:: -1 if reverse else 1]:
            inner = _Builder(self.stored, (*self.iteration, index), self.steps)
            slices = [inner.slice(stack, index) for stack in loop.stacks]
            results[index] = inner.inline(loop.jaxpr, loop.shared + carried + slices)
            carried = results[index][: len(carried)]
        for position in range(len(carried), len(outputs)):
            parts = [results[index][position] for index in range(length)]
            self._plain(lambda *arrays: [jnp.stack(arrays)], parts, [outputs[position]])
        return carried + outputs[len(carried) :]

    def slice(self, stack: Value, index: int) -> Value:
        part = Value(stack.shape[1:], stack.dtype)
        self._plain(lambda array: [array[index]], [stack], [part])
        return part


@dataclasses.dataclass(frozen=True)
class _Scan:
    jaxpr: Any
    shared: list[Value]
    carried: list[Value]
    stacks: list[Value]

    @staticmethod
    def of(equation: JaxprEqn, inputs: list[Value]) -> "_Scan":
        # A scanned array has one more axis outside the loop than inside. That holds in every JAX
        # version, whereas the parameters that count these arrays have changed.
        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(_like(a).shape == _like(b).shape for a, b in zip(outer, inner, strict=True))

        jaxpr = equation.params["jaxpr"]
        end = unstacked(equation.invars, open_jaxpr(jaxpr).invars)
        start = end - unstacked(equation.outvars, open_jaxpr(jaxpr).outvars)
        return _Scan(jaxpr, inputs[:start], inputs[start:end], inputs[end:])


def _bind(equation: JaxprEqn, *arguments: Any) -> Sequence[Any]:
    options = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*arguments, **options)
    return list(results) if equation.primitive.multiple_results else [results]


def _like(var: Any) -> Value:
    shape, dtype = tuple(getattr(var.aval, "shape", ())), getattr(var.aval, "dtype", None)
    return Value(shape, dtype, getattr(var.aval, "sharding", None))


def _has_products(equation: JaxprEqn) -> bool:
    inside = (each for jaxpr in inner_jaxprs(equation) for each in open_jaxpr(jaxpr).eqns)
    return is_product(equation) or any(map(_has_products, inside))
