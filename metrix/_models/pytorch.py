"""A PyTorch module as a model, Hugging Face's included. PyTorch is never imported here."""

import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metrix._engine.tensors import is_tensor
from metrix._models.base import Forward, Model, ModelInputs, Outputs
from metrix._models.frameworks import Modules, torch_tensors
from metrix._util.trees import copied, map_in_order
from metrix._util.typing import ArrayLike


def is_torch_module(function: Forward) -> bool:
    """Whether it is a PyTorch module, or a method of one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(_owner(function), torch.nn.Module)


class TorchModel(Model):
    """Gives a module its inputs as they are or, if it refuses them, as tensors like its weights.

    Nothing in a module says which it takes: its `forward` may call `torch.from_numpy` itself.
    """

    def __init__(self, function: Forward, *, takes_tensors: bool = False) -> None:
        self.title = f"a {type(_owner(function)).__name__} in memory"
        self._function, self._modules = function, Modules(_owner(function))
        self._signature = _signature(function)
        floats = (each for each in torch_tensors(_owner(function)) if each.is_floating_point())
        self._weight = next((each for each in floats if each.ndim and each.itemsize > 1), None)
        self._call: Forward = self._call_with_tensors if takes_tensors else self._call_first

    def __call__(self, inputs: ModelInputs) -> Outputs:
        with self._modules.evaluating():
            return self._call(inputs)

    def _call_first(self, inputs: ModelInputs) -> Outputs:
        try:
            # The module may overwrite its inputs before it fails.
            outputs, self._call = self._function(copied(inputs)), self._function
        except Exception:
            outputs, self._call = self._call_with_tensors(inputs), self._call_with_tensors
        return outputs

    def _call_with_tensors(self, inputs: ModelInputs) -> Outputs:
        """Call the module with tensors, which are separate arguments if it takes them so."""
        inputs = map_in_order(self._as_tensor, inputs)
        if isinstance(inputs, Mapping) and self._takes_by_name(inputs):
            return self._function(**inputs)  # type: ignore[call-arg]
        if isinstance(inputs, tuple | list) and not self._binds(inputs):
            return self._function(*inputs)
        return self._function(inputs)

    def weight_bytes(self, inputs: ModelInputs = None) -> int | None:
        return self._modules.torch_bytes()

    @property
    def notes(self) -> tuple[str, ...]:
        owner = _owner(self._function)
        is_marked = getattr(getattr(owner, "config", None), "quantization_config", None)
        floats = sum(x.numel() * 2 for x in torch_tensors(owner)) if is_marked else math.inf
        if self.stated_bytes is not None or (self.weight_bytes() or 0) < floats:
            return ()
        return (
            f"{self.title} says that it is quantized, but holds 16 bits or more for each weight, "
            "as if loading had turned it back into floats; state its size with metrix.with_size.",
        )

    def _as_tensor(self, leaf: ArrayLike) -> ArrayLike:
        """An array as a tensor beside the weights: floats in their type, and indices as int64."""
        torch, weight = sys.modules["torch"], self._weight
        if isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind not in "OSU":
            is_narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
            leaf = leaf.astype(np.float32) if is_narrow else leaf
            leaf = torch.from_numpy(np.require(leaf, requirements=("C", "W", "E")))
        if not is_tensor(leaf):
            return leaf
        dtype = None
        if leaf.is_floating_point():
            dtype = torch.get_default_dtype() if weight is None else weight.dtype
        elif leaf.itemsize > 1 and not (leaf.is_complex() or leaf.is_quantized):
            dtype = torch.int64
        return leaf.to(device=None if weight is None else weight.device, dtype=dtype)

    def _takes_by_name(self, inputs: Mapping[str, ArrayLike]) -> bool:
        return any(name in self._signature.parameters for name in inputs) and self._binds(**inputs)

    def _binds(self, /, *args: object, **named: object) -> bool:
        try:
            self._signature.bind(*args, **named)
        except TypeError:
            return False
        return True


def _owner(function: Forward) -> Any:
    return getattr(function, "__self__", function)


def _signature(function: Any) -> inspect.Signature:
    """What a module takes. A wrapper, such as `DataParallel`, takes what its one child does."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # TorchScript keeps no Python signature.
        return inspect.signature(lambda *args: None)
    kinds = [each.kind for each in signature.parameters.values()]
    children = list(_owner(function).children())
    passes_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return _signature(children[0]) if passes_on and len(children) == 1 else signature
