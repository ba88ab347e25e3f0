"""The model that `quantize_model`, `tune` and `load_weights` return."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from metrix._models import Calibration, Handle, Inputs, InputsNeededError, Model, Outputs, Ranges
from metrix._scoring.batch import Batch
from metrix._scoring.padding import attended
from metrix._util.files import PathLike
from metrix.quant._check import NOT_CHECKED, check_outputs
from metrix.quant._plan import Plan
from metrix.quant._weights_file import WeightsFile

# Plans for a float model, given a batch of its inputs or None.
Planner = Callable[[Model, Inputs], tuple[Plan, Calibration]]


class Planned(Model):
    """Plans and quantizes on first use, since a JAX model's layers may take a batch to find."""

    obstacle = "this model is already quantized; start from the float model"

    def __init__(self, source: Model, planner: Planner) -> None:
        self._source, self._planner = source, planner
        self.provider, self.takes_devices = source.provider, source.takes_devices
        self.inputs = source.inputs
        self._built: tuple[Plan, Model] | None = None

    def build(self, inputs: Inputs = None) -> tuple[Plan, Model]:
        if self._built is None:
            plan, calibration = self._planner(self._source, inputs)
            self._source = self._source.calibrated(calibration)
            self._built = plan, self._source.quantized(plan._ranges)
        return self._built

    def __call__(self, inputs: Inputs) -> Outputs:
        return self.build(inputs)[1](inputs)

    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        return self.build(inputs)[1].weight_bytes(inputs)

    def on(self, provider: str) -> Model:
        moved = Planned(self._source.on(provider), self._planner)
        if self._built:
            moved._built = self._built[0], self._built[1].on(provider)
        return moved

    @property
    def source(self) -> Model:
        return self._source

    @property
    def notes(self) -> tuple[str, ...]:
        return self.build()[1].notes

    @property
    def ranges(self) -> Ranges:
        return self.build()[0]._ranges


class QuantizedModel(Handle):
    """A model with some of its layers quantized, as `quantize_model` and `tune` return it.

    Call it as you would the float model, at any batch size. Print it for a table of its layers.
    A JAX model that was quantized without statistics finds its layers on its first call, and until
    then its properties raise `ValueError`.

    Example:
        >>> import numpy as np
        >>> from metrix.quant import quantize_model
        >>> weight = np.float32([[1, 0], [0, 2]])
        >>> int8 = quantize_model(lambda x: x @ weight)
        >>> int8(np.float32([[255, 100]])).round().tolist()
        [[255.0, 200.0]]
        >>> int8.precisions, int8.float_layers
        ({'weight': 'int8'}, {})
    """

    _model: Planned

    def __init__(self, model: Planned, *, checks_first_call: bool = False) -> None:
        self._model, self._checks_first_call = model, checks_first_call
        self._verdict = NOT_CHECKED

    def __call__(self, inputs: Inputs) -> Outputs:
        """Return the outputs for one batch of `inputs`, in the float model's form."""
        outputs = self._model(inputs)
        if self._checks_first_call and _can_be_read(outputs):
            self._checks_first_call = False
            if not self._model.source.has_effects(inputs):
                self._check([Batch(inputs, mask=attended(inputs))], "its first batch")
        return outputs

    def _check(self, sample: Sequence[Batch], examples: str) -> None:
        plan, quantized = self._model.build()
        self._verdict = check_outputs(self._model.source, quantized, plan, sample, examples)

    @property
    def plan(self) -> Plan:
        """Each layer's range and precision, which `quantize_model(model, plan=...)` replays."""
        return self._model.build()[0]

    @property
    def precisions(self) -> dict[str, str]:
        """The format of each layer's weight by the layer's name, such as "int8" or "float32"."""
        return self.plan.precisions

    @property
    def float_layers(self) -> dict[str, str]:
        """The names of the layers that are left in float, each mapped to the reason."""
        return {layer.name: layer.reason for layer in self.plan.layers if layer.reason is not None}

    def save(self, path: PathLike) -> None:
        """Write an ONNX model as a standard QDQ file, atomically.

        Args:
            path: the file to write.

        Raises:
            TypeError: if this is a JAX model, which has no file format. Use `save_weights`.
            FileExistsError: if `path` holds the float model.
        """
        self._model.build()[1].save(path)

    def save_weights(self, path: PathLike) -> None:
        """Write a JAX model's packed weights and its plan as a safetensors file, atomically.

        `load_weights` reads it. This needs the `safetensors` extra.

        Args:
            path: the file to write.

        Raises:
            TypeError: if this is an ONNX model, which `save` writes whole.
            ValueError: if the model's layers are not known yet.
        """
        plan, quantized = self._model.build()
        arrays, source = quantized.packed_weights(), self._model.source
        # A plan from an older file has no fingerprints, so the model's own layers take their place.
        own = {layer.name: layer for layer in source.layers(plan._inputs)}
        layers = tuple(replace(it, _layer=own[it.name]) for it in plan.layers)
        plan = replace(plan, layers=layers, _parameters=())
        WeightsFile(plan, source.parameters(plan._inputs), {}, arrays).write(path)

    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        """Measure all the arrays that the model runs on, those in float included.

        Args:
            inputs: one batch, for a JAX model whose layers are not known yet.

        Returns:
            Their size in bytes.
        """
        return self._model.weight_bytes(inputs)

    def __repr__(self) -> str:
        try:
            return f"<QuantizedModel: {self.plan._summary}>"
        except InputsNeededError:
            return "<QuantizedModel: its layers are found on the first call>"

    def __str__(self) -> str:
        try:
            return "\n".join([str(self.plan), *self._model.source.remarks(), self._verdict])
        except InputsNeededError:
            return repr(self)


def _can_be_read(outputs: Outputs) -> bool:
    """Whether their values are at hand, and are neither traced nor partly on other hosts."""
    return all(
        not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(outputs)
    )
