"""A Python callable as a model."""

from typing import Any

from metrix._models.base import Model


class FunctionModel(Model):
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, inputs: Any) -> Any:
        return self._function(inputs)

    def weight_bytes(self, inputs: Any = None) -> int | None:
        return None

    def layers(self, inputs: Any = None) -> Any:
        raise NotImplementedError

    def observe(self, inputs: Any, mask: Any = None) -> Any:
        raise NotImplementedError

    def quantized(self, ranges: Any) -> Any:
        raise NotImplementedError
