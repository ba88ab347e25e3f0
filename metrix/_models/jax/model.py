"""A Python callable as a model. If JAX can trace it, it has layers."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._kernels.integer import Codes, Grid
from metrix._models.activations import Activations, Mask
from metrix._models.base import Forward, Inputs, InputsNeededError, Layer, Model, Outputs, Ranges
from metrix._models.frameworks import TORCH_ADVICE, Modules
from metrix._models.jax.graph import Site, Value, constant
from metrix._models.jax.program import (
    Arguments,
    Either,
    Float,
    Int8,
    Operand,
    Program,
    Signature,
    Table,
)
from metrix._util.messages import warn

_JAX_ADVICE = (
    "the model's layers are found by tracing it, so it must work under jax.jit on these inputs: "
    "use jax.numpy in place of NumPy and lax.cond in place of `if`, or pass an ONNX file"
)


class FunctionModel(Model):
    """Traces its function once for each shape of inputs. All the traces share their weights."""

    takes_devices = True

    def __init__(self, function: Forward) -> None:
        self._function = function
        self._modules = Modules(function)
        self._programs: dict[Signature, Program] = {}
        self.weights = _Weights()
        self._in_float = _Quantized(self, {})

    def __call__(self, inputs: Inputs) -> Outputs:
        with self._modules.evaluating():
            return self._function(inputs)

    def layers(self, inputs: Inputs = None) -> tuple[Layer, ...]:
        return tuple(self.program(inputs).layers.values())

    def observe(self, inputs: Inputs, mask: Mask = None) -> tuple[Outputs, dict[str, Activations]]:
        program, arrays = self.program_and_arrays(inputs)
        outputs, seen = program.observe(self._in_float.arguments(program), arrays, mask)
        seen = {name: seen[name] for name, it in program.layers.items() if not it.obstacle}
        return program.unflatten(outputs), seen

    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        # A NumPy or PyTorch model can fail in any way when it is handed a tracer.
        with contextlib.suppress(Exception):
            return sum(each.size * int(each.dtype.itemsize) for each in self.program(inputs).stored)
        return self._modules.torch_bytes()

    def remarks(self, inputs: Inputs = None) -> tuple[str, ...]:
        return self.program(inputs).remarks

    def quantized(self, ranges: Ranges) -> Model:
        return _Quantized(self, ranges)

    def trial(self, ranges: Ranges) -> Forward:
        return _Trial(self, ranges)

    def compiled(self) -> Forward:
        traceable = True

        def run(inputs: Inputs) -> Outputs:
            nonlocal traceable
            traceable = traceable and self.weight_bytes(inputs) is not None
            return self._in_float(inputs) if traceable else self(inputs)

        return run

    def program(self, inputs: Inputs) -> Program:
        """The trace for inputs like these or, without any, the first trace."""
        if inputs is not None:
            return self.program_and_arrays(inputs)[0]
        if not self._programs:
            raise InputsNeededError(
                "a JAX model's layers are found when it first runs; call it on one batch first"
            )
        return next(iter(self._programs.values()))

    def program_and_arrays(self, inputs: Inputs) -> tuple[Program, list[Array]]:
        signature, arrays = Signature.split(inputs)
        if signature not in self._programs:
            try:
                with self._modules.evaluating():
                    self._programs[signature] = Program(self._function, signature)
            except (TypeError, AttributeError) as error:
                advice = TORCH_ADVICE if self._modules.of_torch else _JAX_ADVICE
                cause = str(error).partition("\n")[0]
                raise TypeError(
                    f"JAX cannot trace the model: {cause}\nNote that {advice}"
                ) from error
        return self._programs[signature], arrays


class _Weights:
    """A function's weights on the device, in float or as codes. Each is put there once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Layer, Any]] = {}
        self._copies: dict[Hashable, tuple[object, Array]] = {}
        self._tables: dict[int, Table | None] = {}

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
            weight: Any = constant(site.weight)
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

    def table(self, program: Program, site: Site, matrix: Value) -> Table | None:
        """A layer's codes as a stand-in for `matrix`, if they match it to within one step."""
        codes = self.of(program, site, as_codes=True)
        if id(codes) not in self._tables:
            host, wanted = jax.device_get(codes), np.asarray(matrix.stored)
            self._tables[id(codes)] = None
            for transposed, values in ((False, wanted), (True, wanted.T)):
                fits = host.values.shape == (1, *values.shape)
                if fits and (abs(host.values * host.scale - values) <= host.scale).all():
                    self._tables[id(codes)] = Table(codes, transposed)
        return self._tables[id(codes)]


class _Quantized(Model):
    """A function's traces, with the layers in `ranges` in int8 and the rest in float."""

    def __init__(self, source: FunctionModel, ranges: Ranges) -> None:
        self._source, self._ranges = source, dict(ranges)
        self._arguments: dict[Program, Arguments] = {}
        self._replicas: dict[tuple[int, Mesh], Array] = {}

    def __call__(self, inputs: Inputs) -> Outputs:
        program, arrays = self._source.program_and_arrays(inputs)
        arguments = self._replicated(self.arguments(program), arrays)
        return program.unflatten(program.run(arguments, arrays))

    def weight_bytes(self, inputs: Inputs = None) -> int:
        arrays = jax.tree.leaves(self.arguments(self._source.program(inputs)))
        return sum({id(x): int(x.size * x.dtype.itemsize) for x in arrays}.values())

    def arguments(self, program: Program) -> Arguments:
        if program in self._arguments:
            return self._arguments[program]
        known = self._source.program(None).layers
        if self._ranges and (new := [name for name in program.layers if name not in known]):
            warn(
                "inputs of this shape reach layers that the model's plan lacks, which run in "
                f"float: {', '.join(map(repr, new))}"
            )
        # The caller may be inside jit, and what is kept here must outlive that trace.
        with jax.ensure_compile_time_eval():
            tables = self._tables(program)
            kept = program.kept_in_float(self._never_float(program), tables)
            on_device = self._source.weights.on_device
            stored = [on_device(x.stored) if x in kept else tables.get(x) for x in program.stored]
            operands = {
                site.name: self._operand(program, site, is_tied=site.weight.source in kept)
                for site in program.sites
            }
        return self._arguments.setdefault(program, Arguments(stored, operands))

    def _tables(self, program: Program) -> dict[Value, Table]:
        """The matrices that other steps can read from int8 layers' codes, so no float is held."""
        in_float = {
            it.weight.source for it in program.sites if not self._is_int8(program.layers[it.name])
        }
        return {
            matrix: table
            for site in program.sites
            if (matrix := site.weight.source) in program.read_by_steps - in_float
            and matrix is not None
            and jnp.issubdtype(matrix.dtype, jnp.floating)
            and (table := self._source.weights.table(program, site, matrix))
        }

    def _never_float(self, program: Program) -> list[str]:
        return [it.name for it in program.layers.values() if self._is_int8(it)]

    def _is_int8(self, layer: Layer) -> bool:
        return layer.name in self._ranges and not layer.obstacle

    def _operand(self, program: Program, site: Site, *, is_tied: bool) -> Operand:
        if self._is_int8(program.layers[site.name]):
            return self._int8(program, site, is_tied)
        return self._float(program, site, is_tied)

    def _float(self, program: Program, site: Site, is_tied: bool) -> Float:
        return Float(None if is_tied else self._source.weights.of(program, site, as_codes=False))

    def _int8(self, program: Program, site: Site, is_tied: bool) -> Int8:
        # In a trial, a layer that is off borrows a range, so that all operands have one form.
        bounds = self._ranges.get(site.name, next(iter(self._ranges.values()), (0.0, 1.0)))
        grid = None if bounds is None else jax.device_put(Grid.spanning(*np.array(bounds)))
        codes = None if is_tied else self._source.weights.of(program, site, as_codes=True)
        return Int8(codes, grid)

    def _replicated(self, arguments: Arguments, arrays: list[Array]) -> Arguments:
        """The arguments, copied once to each device that the inputs `arrays` are spread over."""
        concrete = (x for x in arrays if not isinstance(x, jax.core.Tracer))
        sharding = next((x.sharding for x in concrete if isinstance(x, jax.Array)), None)
        if not isinstance(sharding, NamedSharding) or not isinstance(mesh := sharding.mesh, Mesh):
            return arguments
        everywhere = NamedSharding(mesh, PartitionSpec())

        def replica(array: Any) -> Any:
            if isinstance(array, jax.Ref) or len(array.sharding.device_set) > 1:
                return array
            if (key := (id(array), mesh)) not in self._replicas:
                with jax.ensure_compile_time_eval():
                    self._replicas[key] = jax.device_put(array, everywhere)
            return self._replicas[key]

        replicas: Arguments = jax.tree.map(replica, arguments)
        return replicas


class _Trial(_Quantized):
    """A quantized model that holds every layer in both precisions, for trying many choices."""

    def _never_float(self, program: Program) -> list[str]:
        return []

    def _operand(self, program: Program, site: Site, *, is_tied: bool) -> Operand:
        in_float = self._float(program, site, is_tied)
        if program.layers[site.name].obstacle:
            return in_float
        use_int8 = jnp.asarray(site.name in self._ranges)
        return Either(use_int8, self._int8(program, site, is_tied), in_float)
