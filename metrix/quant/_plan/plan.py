"""The public form of a recipe."""

import dataclasses
from typing import Self

from metrix._util.files import PathLike, write_atomically
from metrix.quant._plan.recipe import LayerPlan, Recipe


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a model is quantized. `quantize_model(model, plan=plan)` rebuilds the model from it.

    Attributes:
        layers: a `LayerPlan` for each layer, in order of execution.
        method: how the ranges were chosen: a method of `Statistics.range`, "dynamic", or
            "weight-only" if the layers' inputs stay in float.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> weight = np.eye(2, dtype="float32")
        >>> int8 = quant.quantize_model(lambda x: x @ weight)
        >>> _ = int8(np.ones((1, 2), "float32"))
        >>> print(quant.quantize_model(lambda x: x @ weight, plan=int8.plan).plan)
        layer   type    precision  input range, or why in float
        weight  linear  int8       only the weight is quantized
        Without statistics, only the weights are quantized, which is safe without data.
    """

    _recipe: Recipe

    @property
    def layers(self) -> tuple[LayerPlan, ...]:
        return self._recipe.layers

    @property
    def method(self) -> str:
        return self._recipe.method

    @property
    def precisions(self) -> dict[str, str]:
        """Each layer's precision, by the layer's name, in order of execution."""
        return {layer.name: layer.precision for layer in self.layers}

    def save(self, path: PathLike) -> None:
        """Write a versioned JSON file, atomically. It has a line for each layer, to edit by hand.

        Args:
            path: the file to write.
        """
        from metrix.quant._files import plan_text

        write_atomically(path, plan_text(self._recipe))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: the file to read.

        Returns:
            The plan.

        Raises:
            ValueError: if the file is damaged, of another kind, or from a newer metrix.
        """
        from metrix.quant._files import read_plan

        return cls(read_plan(path))

    def __repr__(self) -> str:
        return f"<Plan: {self._recipe.summary}>"

    def __str__(self) -> str:
        return str(self._recipe)
