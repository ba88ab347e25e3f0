"""A model that follows a plan."""

from collections.abc import Callable
from typing import Any

from metrix._models import InputsNeededError, Layer, Model, Ranges
from metrix._models.base import Handle, QuantizedCopy
from metrix._util.files import PathLike
from metrix.quant._plan import Plan


class QuantizedModel(Handle):
    """What `quantize_model` returns: call it as you would the float model, or print it."""

    _model: "_Planned"

    def __init__(self, source: Model, planner: Callable[..., Plan]) -> None:
        self._model = _Planned(source, planner)

    def __call__(self, inputs: Any) -> Any:
        return self._model(inputs)

    @property
    def plan(self) -> Plan:
        """Each layer's range and precision. It saves as JSON, and replays as `plan=`."""
        return self._model.plan()

    @property
    def precisions(self) -> dict[str, str]:
        """`{layer: "int8" | "float32"}`, in order of execution."""
        return self.plan.precisions

    @property
    def float_layers(self) -> dict[str, str]:
        """Each layer that is left in float, and why."""
        return {layer.name: layer.reason for layer in self.plan.layers if layer.reason is not None}

    def save(self, path: PathLike) -> None:
        """Write an ONNX model as a standard QDQ file. For a JAX model, save its `plan`."""
        self._model.save(path)

    def weight_bytes(self, inputs: Any = None) -> int | None:
        """The size of all the arrays that the model runs on, those in float included."""
        return self._model.weight_bytes(inputs)

    def __repr__(self) -> str:
        try:
            precisions = list(self.precisions.values())
        except InputsNeededError:
            return "<QuantizedModel: its layers are found on the first call>"
        return f"<QuantizedModel: {precisions.count('int8')} of {len(precisions)} layers in int8>"

    def __str__(self) -> str:
        try:
            return "\n".join([str(self.plan), *self._model.remarks()])
        except InputsNeededError:
            return repr(self)


class _Planned(QuantizedCopy):
    """Plans and quantizes on first use, since a JAX model's layers may take a batch to find."""

    def __init__(self, source: Model, planner: Callable[..., Plan]) -> None:
        self._source = source
        self._planner = planner
        self._built: tuple[Plan, Model] | None = None

    def __call__(self, inputs: Any) -> Any:
        return self._build(inputs)[1](inputs)

    def plan(self) -> Plan:
        return self._build()[0]

    @property
    def takes_devices(self) -> bool:
        return self._source.takes_devices

    @property
    def source(self) -> Model:
        return self._source

    @property
    def ranges(self) -> Ranges:
        return self.plan()._ranges

    def save(self, path: Any) -> None:
        self._build()[1].save(path)

    def weight_bytes(self, inputs: Any = None) -> int | None:
        return self._build(inputs)[1].weight_bytes(inputs)

    def layers(self, inputs: Any = None) -> tuple[Layer, ...]:
        self._build(inputs)
        return self._source.layers(inputs)

    def _build(self, inputs: Any = None) -> tuple[Plan, Model]:
        if self._built is None:
            plan = self._planner(inputs=inputs)
            self._built = plan, self._source.quantized(plan._ranges)
        return self._built
