"""Calibrates and quantizes a Python callable that JAX can trace."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metrix._models import Mask
from metrix._models.base import Model, ModelInputs, Outputs
from metrix._models.function import FunctionModel, Signature
from metrix._util.messages import warn
from metrix._util.typing import HostArray
from metrix.accumulators import merge
from metrix.quant._calibration.activations import Activations
from metrix.quant._jax.graph import Seen, constant
from metrix.quant._jax.operands import Arguments
from metrix.quant._jax.program import Executable
from metrix.quant._jax.watchers import ActivationWatcher, Gram, GramWatcher, RowWatcher, SampledRows
from metrix.quant._jax.weights import WeightStore
from metrix.quant._layers import Layer, Ranges
from metrix.quant._quantizable import (
    TORCH_ADVICE,
    Calibration,
    InputsNeededError,
    Quantizable,
    Weight,
)
from metrix.quant._scheme import Scheme

_JAX_ADVICE = (
    "the model's layers are found by tracing it, so it must work under jax.jit on these inputs: "
    "use jax.numpy in place of NumPy and lax.cond in place of `if`, or pass an ONNX file"
)


class QuantizableFunction(Quantizable):
    """Has a program for each shape of inputs. All the programs share their weights."""

    _model: FunctionModel

    def __init__(self, model: FunctionModel) -> None:
        self._model = model
        self._programs: dict[Signature, Executable] = {}
        self._weights = WeightStore(Scheme())
        self._in_float = self.compiled()

    def layers(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return tuple(self._weights.layers(self.program(inputs)).values())

    def observe(
        self, inputs: ModelInputs, mask: Mask = None
    ) -> tuple[Outputs, dict[str, Activations]]:
        program, arrays = self.program_and_arrays(inputs)
        outputs, seen = program.observe(
            self._in_float.arguments(program), arrays, ActivationWatcher(mask)
        )
        seen = {name: seen[name] for name, it in program.layers.items() if not it.obstacle}
        return program.unflatten(outputs), seen

    def remarks(self, inputs: ModelInputs = None) -> tuple[str, ...]:
        return self.program(inputs).remarks

    def parameters(self, inputs: ModelInputs = None) -> tuple[Layer, ...]:
        return self.program(inputs).parameters()

    def with_scheme(self, scheme: Scheme, calibration: Calibration | None = None) -> Self:
        calibration, other = calibration or Calibration(), copy.copy(self)
        find_grams = functools.partial(self._grams, calibration.examples, scheme.gptq_version)
        other.scheme, other._weights = scheme, WeightStore(scheme, calibration, find_grams)
        return other

    def weight(self, name: str) -> Weight:
        program = self.program(None)
        if name not in program.layers:
            table = np.asarray(program.tables[name].stored, np.float32)
            return Weight(table.T[None], np.arange(table.shape[1])[None], (name,))
        site = next(each for each in program.sites if each.name == name)
        sharers = (each for each, owner in program.owners.items() if owner == program.owners[name])
        with jax.ensure_compile_time_eval():
            matrices = np.asarray(site.matrices(np.asarray(constant(site.weight)), None))
        return Weight(matrices, site.layout.term_channels(), tuple(sharers))

    def sample_rows(self, inputs: ModelInputs, mask: Mask, count: int) -> dict[str, HostArray]:
        program, arrays = self.program_and_arrays(inputs)
        watcher = RowWatcher(mask, count)
        _, seen = program.observe(self._in_float.arguments(program), arrays, watcher)
        return {
            name: np.asarray(cast(SampledRows, seen[name]).rows)
            for name, layer in program.layers.items()
            if not layer.obstacle
        }

    def quantized(self, ranges: Ranges) -> Model:
        return QuantizedFunction(self, self._weights, ranges)

    def compiled(self) -> "QuantizedFunction":
        # With a shared store, quantized models would keep these float weights on the device.
        return QuantizedFunction(self, WeightStore(Scheme()), {})

    def program(self, inputs: ModelInputs) -> Executable:
        """The trace for inputs like these or, without any, the first trace."""
        if inputs is not None:
            return self.program_and_arrays(inputs)[0]
        if not self._programs:
            raise InputsNeededError(
                "a JAX model's layers are found when it first runs; call it on one batch first"
            )
        return next(iter(self._programs.values()))

    def program_and_arrays(self, inputs: ModelInputs) -> tuple[Executable, list[Array]]:
        signature, arrays = Signature.split(inputs)
        if signature not in self._programs:
            try:
                trace = self._model.trace(signature)
                self._programs[signature] = Executable(self._model.function, *trace)
            except (TypeError, AttributeError) as error:
                advice = TORCH_ADVICE if self._model.modules.of_torch else _JAX_ADVICE
                cause = str(error).partition("\n")[0]
                raise TypeError(
                    f"JAX cannot trace the model: {cause}\nNote that {advice}"
                ) from error
        return self._programs[signature], arrays

    def _grams(
        self, examples: Sequence[tuple[ModelInputs, Mask]], version: int
    ) -> dict[str, HostArray]:
        """X^T X of the inputs X of each weight, by the name of the layer that owns it."""
        in_float = self.compiled()
        totals: Seen = {}
        for inputs, mask in examples:
            program, arrays = self.program_and_arrays(inputs)
            _, seen = program.observe(
                in_float.arguments(program), arrays, GramWatcher(mask, version)
            )
            for name, gram in jax.device_get(seen).items():
                owner = program.owners[name]
                totals[owner] = merge(totals[owner], gram) if owner in totals else gram
        return {name: cast(Gram, total).matrices for name, total in totals.items()}


class QuantizedFunction(Model):
    """A function's traces, with the layers in `ranges` quantized and the rest in float."""

    def __init__(self, source: QuantizableFunction, weights: WeightStore, ranges: Ranges) -> None:
        self._source, self._weights, self._ranges = source, weights, dict(ranges)
        self._arguments: dict[Executable, Arguments] = {}
        self._replicas: dict[tuple[int, Mesh], Array] = {}

    def __call__(self, inputs: ModelInputs) -> Outputs:
        program, arrays = self._source.program_and_arrays(inputs)
        arguments = self._replicated(self.arguments(program), arrays)
        return program.unflatten(program.run(arguments, arrays))

    def weight_bytes(self, inputs: ModelInputs = None) -> int:
        arrays = jax.tree.leaves(self.arguments(self._source.program(inputs)))
        return sum({id(x): int(x.size * x.dtype.itemsize) for x in arrays}.values())

    def packed_weights(self) -> dict[str, HostArray]:
        held = self.arguments(self._source.program(None))
        return self._weights.packed_among(jax.tree.leaves(held))

    def arguments(self, program: Executable) -> Arguments:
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
            arguments = self._weights.arguments(program, self._ranges)
        return self._arguments.setdefault(program, arguments)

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
