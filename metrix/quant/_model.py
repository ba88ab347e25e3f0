"""The model that `quantize_model`, `tune` and `load_weights` return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

import jax

from metrix._data.batch import Batch
from metrix._data.padding import attended, position_mask
from metrix._models import Handle, Model, ModelInputs, Outputs
from metrix._models.base import Forward
from metrix._models.function import FunctionModel
from metrix._scoring.layers import FirstExamples, Precompiled, layer_probes
from metrix._util import progress
from metrix._util.files import PathLike
from metrix._util.typing import HostArray
from metrix.quant._backends import as_quantizable
from metrix.quant._jax.model import QuantizableFunction, QuantizedFunction
from metrix.quant._layers import PLAN_KEY, RANGES_KEY
from metrix.quant._matching import ModelRecord
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Calibration, InputsNeededError, Quantizable
from metrix.quant._search.check import NOT_CHECKED, Check
from metrix.quant._search.probe import LayerProbe

if TYPE_CHECKING:
    from metrix._models.onnx.model import OnnxModel


class Planned(Precompiled):
    """Plans and quantizes on first use, since a JAX model's layers may take a batch to find.

    `planner` takes a batch of inputs, or None. `examples` and `packed` are as in `Calibration`.
    """

    def __init__(
        self,
        source: Quantizable,
        planner: Callable[[ModelInputs], Recipe],
        examples: Sequence[Batch] = (),
        packed: Mapping[str, HostArray] | None = None,
    ) -> None:
        self.source, self._planner = source, planner
        self._examples, self._packed = examples, packed or {}
        self.provider, self.takes_devices = source.model.provider, source.model.takes_devices
        self.inputs = source.model.inputs
        self.check_summary = NOT_CHECKED
        self._built: tuple[Recipe, Model] | None = None

    @classmethod
    def of(cls, source: Quantizable, recipe: Recipe, examples: Sequence[Batch]) -> Self:
        return cls(source, lambda _: recipe, examples)

    def build(self, inputs: ModelInputs = None) -> tuple[Recipe, Model]:
        if self._built is None:
            recipe = self._planner(inputs)
            kept = self._examples if recipe.scheme.needs_examples else ()
            masked = [(it.inputs, position_mask(it)) for it in kept]
            calibration = Calibration(recipe.smoothing, masked, recipe.directions, self._packed)
            progress.step(f"quantizing {recipe.summary}")
            self.source = self.source.with_scheme(recipe.scheme, calibration)
            self._built = recipe, self.source.quantized(recipe.ranges)
        return self._built

    def __call__(self, inputs: ModelInputs) -> Outputs:
        return self.build(inputs)[1](inputs)

    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        return self.build(inputs)[1].weight_bytes(inputs)

    def on(self, provider: str) -> Model:
        if self.provider in (None, provider):
            return self
        recipe, quantized = self.build()
        source = as_quantizable(self.source, provider).with_scheme(recipe.scheme)
        moved = Planned(source, self._planner)
        moved._built = recipe, quantized.on(provider)
        return moved

    @property
    def notes(self) -> tuple[str, ...]:
        return self.build()[1].notes

    def compile_alike(self, other: Model) -> Forward:
        if not isinstance(other, FunctionModel):
            return other
        source = self.source if other is self.source.model else QuantizableFunction(other)
        compiled = source.compiled()
        return lambda inputs: compiled(inputs) if other.is_traceable(inputs) else other(inputs)


def _probe(candidate: Model, baseline: Model, sample: FirstExamples) -> LayerProbe | None:
    """The errors by layer of a candidate that metrix quantized, as `layer_probes` wants them."""
    if isinstance(candidate, Planned):
        recipe = candidate.build()[0]
        return LayerProbe(candidate.source, recipe.scheme, recipe.ranges, recipe.smoothing, sample)
    # A quantized file holds its plan but not its float model, so the baseline stands in.
    keys = {PLAN_KEY, RANGES_KEY}
    if keys.isdisjoint(candidate.metadata) or keys & {*baseline.metadata} or not baseline.provider:
        return None
    from metrix.quant._files import noted_plan

    noted = noted_plan(candidate.metadata)
    return LayerProbe(as_quantizable(baseline), *noted, sample) if noted else None


layer_probes.append(_probe)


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

    def __call__(self, inputs: ModelInputs) -> Outputs:
        """Return the outputs for one batch of `inputs`, in the float model's form."""
        outputs = self._model(inputs)
        if self._checks_first_call and _can_be_read(outputs):
            self._checks_first_call = False
            source = self._model.source
            if not (isinstance(source, QuantizableFunction) and source.program(inputs).has_effects):
                check = Check(source, [Batch(inputs, mask=attended(inputs))], "its first batch")
                finding = check.measure(self._model)
                self._model.check_summary = finding.summary
                check.warn_of_ruin(finding, self._model.build()[0])
        return outputs

    @property
    def plan(self) -> Plan:
        """Each layer's range and precision, which `quantize_model(model, plan=...)` replays."""
        return Plan(self._model.build()[0])

    @property
    def precisions(self) -> dict[str, str]:
        """The format of each layer's weight by the layer's name, such as "int8" or "float32"."""
        return self.plan.precisions

    @property
    def float_layers(self) -> dict[str, str]:
        """The names of the layers that are left in float, each mapped to the reason."""
        return {layer.name: layer.reason for layer in self.plan.layers if layer.reason is not None}

    def save(self, path: PathLike) -> None:
        """Write an ONNX model as one file that onnxruntime runs, atomically.

        Args:
            path: the file to write.

        Raises:
            TypeError: if this is a JAX model, which has no file format. Use `save_weights`.
            FileExistsError: if `path` holds the float model.
        """
        from metrix.quant._files import plan_text

        recipe, quantized = self._model.build()
        if isinstance(quantized, QuantizedFunction):
            raise TypeError(
                "a JAX model is code, and has no file format; save its plan with "
                "`model.plan.save(path)`, and rebuild it with `quantize_model(model, plan=path)`, "
                "or save its packed weights with `model.save_weights(path)`"
            )
        # A report needs no fingerprints or directions, which would take most of the room.
        record = ModelRecord(tuple(replace(it, fingerprint=None) for it in recipe.model.layers))
        metadata = {PLAN_KEY: plan_text(replace(recipe, model=record, directions={}))}
        cast("OnnxModel", quantized).save(path, metadata)

    def save_weights(self, path: PathLike) -> None:
        """Write a JAX model's packed weights and its plan as a safetensors file, atomically.

        `load_weights` reads it. This needs the `safetensors` extra.

        Args:
            path: the file to write.

        Raises:
            TypeError: if this is an ONNX model, which `save` writes whole.
            ValueError: if the model's layers are not known yet.
        """
        from metrix.quant._files import WeightsFile

        recipe, quantized = self._model.build()
        arrays, source, inputs = packed_weights(quantized), self._model.source, recipe.model.inputs
        # A plan from an older file has no fingerprints, so the model's own layers take their place.
        own = {layer.name: layer for layer in source.layers(inputs)}
        record = ModelRecord(tuple(own[it.name] for it in recipe.layers), inputs=inputs)
        file = WeightsFile(replace(recipe, model=record), source.parameters(inputs), {}, arrays)
        file.write(path)

    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        """Measure all the arrays that the model runs on, those in float included.

        Args:
            inputs: one batch, for a JAX model whose layers are not known yet.

        Returns:
            Their size in bytes.
        """
        return self._model.weight_bytes(inputs)

    def __repr__(self) -> str:
        try:
            return f"<QuantizedModel: {self._model.build()[0].summary}>"
        except InputsNeededError:
            return "<QuantizedModel: its layers are found on the first call>"

    def __str__(self) -> str:
        try:
            lines = [str(self.plan), *self._model.source.remarks(), self._model.check_summary]
            return "\n".join(filter(None, lines))
        except InputsNeededError:
            return repr(self)


def _can_be_read(outputs: Outputs) -> bool:
    """Whether their values are at hand, and are neither traced nor partly on other hosts."""
    return all(
        not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(outputs)
    )


def packed_weights(quantized: Model) -> dict[str, HostArray]:
    """The arrays of the quantized weights, by names such as "layer/codes"."""
    if not isinstance(quantized, QuantizedFunction):
        raise TypeError(
            "an ONNX file holds its own weights; write it with `save(path)`, and use that path as "
            "the model"
        )
    return quantized.packed_weights()
