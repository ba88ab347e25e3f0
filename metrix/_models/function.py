"""A Python callable as a model. Those that JAX can trace have layers."""

import contextlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._kernels.integer import Codes, Grid
from metrix._models.activations import Activations
from metrix._models.base import InputsNeededError, Layer, Model, QuantizedCopy, Range, Ranges
from metrix._models.graph import Site, constant
from metrix._models.program import Arguments, Either, Int8, Operand, Program
from metrix._models.signature import Signature


class FunctionModel(Model):
    """Traces its function once for each shape of inputs. All traces share their weights."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._programs: dict[Signature, Program] = {}
        self._weights = _Weights()
        self._in_float = _Variant(self, {})

    def __call__(self, inputs: Any) -> Any:
        return self._function(inputs)

    @property
    def takes_devices(self) -> bool:
        return True

    def layers(self, inputs: Any = None) -> tuple[Layer, ...]:
        return tuple(self.program(inputs).layers.values())

    def observe(self, inputs: Any, mask: Any = None) -> tuple[Any, dict[str, Activations]]:
        program, arrays = self.program_and_arrays(inputs)
        outputs, seen = program.observe(self._in_float.arguments(program), arrays, mask)
        seen = {name: seen[name] for name, it in program.layers.items() if not it.obstacle}
        return program.in_order(outputs), seen

    def weight_bytes(self, inputs: Any = None) -> int | None:
        # A NumPy or PyTorch model can fail in any way when it is handed a tracer.
        with contextlib.suppress(Exception):
            return self.program(inputs).stored_bytes
        return None

    def remarks(self, inputs: Any = None) -> tuple[str, ...]:
        return self.program(inputs).remarks

    def quantized(self, ranges: Ranges) -> Model:
        return _Variant(self, ranges)

    def trial(self, ranges: Ranges) -> Callable[[Any], Any]:
        return _Trial(self, ranges)

    def compiled(self) -> Callable[[Any], Any]:
        traceable = True

        def run(inputs: Any) -> Any:
            nonlocal traceable
            traceable = traceable and self.weight_bytes(inputs) is not None
            return self._in_float(inputs) if traceable else self(inputs)

        return run

    def program(self, inputs: Any) -> Program:
        """The trace for inputs like these; without any, the first trace."""
        if inputs is not None:
            return self.program_and_arrays(inputs)[0]
        if not self._programs:
            raise InputsNeededError(
                "a JAX model's layers are found when it first runs; call it on one batch first"
            )
        return next(iter(self._programs.values()))

    def program_and_arrays(self, inputs: Any) -> tuple[Program, list[Any]]:
        signature, arrays = Signature.split(inputs)
        if signature not in self._programs:
            self._programs[signature] = Program(self._function, signature)
        return self._programs[signature], arrays


class _Weights:
    """Weights on the device, in float or as codes, each made once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Layer, Any]] = {}
        self._copies: dict[Hashable, tuple[Any, Array]] = {}

    def on_device(self, array: Any) -> Any:
        if isinstance(array, jax.Array | jax.Ref):
            return array
        host = np.asarray(array)
        key = host.ctypes.data, host.shape, host.strides, host.dtype
        if key not in self._copies:
            # Keeping the host array keeps its address from being used again.
            self._copies[key] = host, jax.device_put(host.copy())
        return self._copies[key][1]

    def of(self, program: Program, site: Site, *, as_codes: bool) -> Any:
        first_use = next(each.name for each in program.sites if each.weight is site.weight)
        key, layer = (first_use, site.layout.weight_layout, as_codes), program.layers[site.name]
        if key not in self._made:
            weight = constant(site.weight)
            if as_codes:
                weight = jax.device_put(Codes.of(site.layout.matrices(np.asarray(weight))))
            self._made[key] = layer, weight if as_codes else self.on_device(weight)
        made_from, weight = self._made[key]
        if not made_from.matches(layer):
            raise ValueError(
                f"the weight of {site.name!r} has changed since the model first ran; "
                "calibrate and quantize the model again"
            )
        return weight


class _Variant(QuantizedCopy):
    """A function's traces, with the layers in `ranges` in int8 and the rest in float."""

    _source: FunctionModel

    def __init__(self, source: FunctionModel, ranges: Ranges) -> None:
        self._source = source
        self._ranges = dict(ranges)
        self._arguments: dict[Program, Arguments] = {}
        self._replicas: dict[tuple[int, Mesh], Array] = {}

    def __call__(self, inputs: Any) -> Any:
        program, arrays = self._source.program_and_arrays(inputs)
        return program.in_order(program.run(self._beside(arrays, program), arrays))

    @property
    def ranges(self) -> Ranges:
        return self._ranges

    def layers(self, inputs: Any = None) -> tuple[Layer, ...]:
        return self._source.layers(inputs)

    def weight_bytes(self, inputs: Any = None) -> int:
        arrays = jax.tree.leaves(self.arguments(self._source.program(inputs)))
        return sum({id(x): int(x.size * x.dtype.itemsize) for x in arrays}.values())

    def arguments(self, program: Program) -> Arguments:
        if program not in self._arguments:
            self._warn_of_new_layers(program)
            # The caller may be inside jit, and what is kept here must outlive that trace.
            with jax.ensure_compile_time_eval():
                stored = [self._source._weights.on_device(each.stored) for each in program.stored]
                operands = {site.name: self._operand(program, site) for site in program.sites}
            self._arguments[program] = Arguments(stored, operands)
        return self._arguments[program]

    def _beside(self, arrays: list[Any], program: Program) -> Arguments:
        """The arguments, copied once to each device that the inputs are spread over."""
        arguments = self.arguments(program)
        concrete = (x for x in arrays if not isinstance(x, jax.core.Tracer))
        sharding = next((x.sharding for x in concrete if isinstance(x, jax.Array)), None)
        if not isinstance(sharding, NamedSharding) or not isinstance(mesh := sharding.mesh, Mesh):
            return arguments

        def replica(array: Any) -> Any:
            if isinstance(array, jax.Ref) or len(array.sharding.device_set) > 1:
                return array
            if (key := (id(array), mesh)) not in self._replicas:
                with jax.ensure_compile_time_eval():
                    self._replicas[key] = jax.device_put(
                        array, NamedSharding(mesh, PartitionSpec())
                    )
            return self._replicas[key]

        replicas: Arguments = jax.tree.map(replica, arguments)
        return replicas

    def _operand(self, program: Program, site: Site) -> Operand:
        if site.name in self._ranges and not program.layers[site.name].obstacle:
            return self._int8(program, site, self._ranges[site.name])
        return self._float(program, site)

    def _float(self, program: Program, site: Site) -> Array:
        weight: Array = self._source._weights.of(program, site, as_codes=False)
        return weight

    def _int8(self, program: Program, site: Site, bounds: Range | None) -> Int8:
        grid = None if bounds is None else jax.device_put(Grid.spanning(*np.array(bounds)))
        return Int8(self._source._weights.of(program, site, as_codes=True), grid)

    def _warn_of_new_layers(self, program: Program) -> None:
        known = self._source.program(None).layers
        if self._ranges and (new := [name for name in program.layers if name not in known]):
            warnings.warn(
                f"inputs of this shape reach layers that the model's plan lacks, which run in "
                f"float: {', '.join(map(repr, new))}",
                RuntimeWarning,
                stacklevel=2,
            )


class _Trial(_Variant):
    """A variant that holds every layer in both precisions."""

    def _operand(self, program: Program, site: Site) -> Operand:
        if program.layers[site.name].obstacle:
            return self._float(program, site)
        # A layer that is off borrows a range, so that its operand has the same form as the others.
        bounds = self._ranges.get(site.name, next(iter(self._ranges.values()), (0.0, 1.0)))
        use_int8 = jnp.asarray(site.name in self._ranges)
        return Either(use_int8, self._int8(program, site, bounds), self._float(program, site))
