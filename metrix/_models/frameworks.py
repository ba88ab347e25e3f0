"""Runs PyTorch and Flax NNX modules in evaluation mode, and leaves them as they were.

Neither library is imported here: a model can only hold modules of one that is already loaded.
Equinox and Flax linen modules need nothing, since calling them cannot change them.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from metrix._engine.tensors import Tensor, is_tensor
from metrix._models.base import Forward, Handle, Model, Outputs
from metrix._models.references import reachable

TORCH_ADVICE = (
    "metrix can score and compare a PyTorch module, but it calibrates and quantizes only JAX "
    "functions and ONNX files; export the module with torch.onnx.export, and pass an ONNX file"
)


class Modules:
    """The modules that a callable is or refers to, as `lambda x: net(x).logits` refers to `net`."""

    def __init__(self, function: Forward) -> None:
        self._torch, nnx = sys.modules.get("torch"), sys.modules.get("flax.nnx")
        torch_types = (self._torch.nn.Module,) if self._torch else ()
        nnx_types = (nnx.Module,) if nnx else ()
        types = (*torch_types, *nnx_types)
        # The search also stops at metrix's own models, which set their modules' modes themselves.
        found = [each for _, each in reachable(function, (*types, Model, Handle))] if types else []
        self.of_torch: list[Any] = [each for each in found if isinstance(each, torch_types)]
        # NNX refuses `setattr` while JAX is tracing, so its flags are set in the modules' dicts.
        self._nnx_flags = [
            vars(each)
            for root in found
            if nnx and isinstance(root, nnx_types)
            for _, each in nnx.iter_graph(root)
            if isinstance(each, nnx_types)
        ]

    def torch_bytes(self) -> int | None:
        """The size of the PyTorch module's tensors. Of several modules, not all may be run."""
        if len(self.of_torch) != 1:
            return None
        (module,) = self.of_torch
        # A quantized layer's packed weights are no parameters, and show only in its state dict.
        held = jax.tree.leaves([*module.state_dict().values(), *module.buffers()])
        tensors = [part for each in filter(is_tensor, held) for part in _stored_parts(each)]
        return sum({(it.device, it.data_ptr()): it.nbytes for it in tensors}.values())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch every submodule to evaluation mode and gradients off, until the block ends.

        The flags are set one by one, because `train()` could not restore a mixture of modes.
        """
        with contextlib.ExitStack() as undo:
            if self._torch and self.of_torch:
                undo.enter_context(self._torch.no_grad())
            for module in (each for root in self.of_torch for each in root.modules()):
                if getattr(module, "training", False):
                    undo.callback(setattr, module, "training", True)
                    module.training = False
            for flags in self._nnx_flags:
                for name in ("deterministic", "use_running_average"):
                    if flags.get(name, True) is not True:
                        undo.callback(flags.update, {name: flags[name]})
                        flags[name] = True
            yield


def _stored_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a sparse one, or a subclass such as torchao's packed weights."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [part for name in names for part in _stored_parts(getattr(tensor, name))]


def wait_for(outputs: Outputs) -> Outputs:
    """Return `outputs` once they are computed. JAX and CUDA both return before the work is done."""
    for leaf in jax.tree.leaves(jax.block_until_ready(outputs)):
        if getattr(leaf, "is_cuda", False):
            sys.modules["torch"].cuda.synchronize(leaf.device)
        elif isinstance(leaf, Mapping):  # JAX doesn't look into a Hugging Face model's output.
            wait_for(list(leaf.values()))
        elif hasattr(leaf, "logits"):
            wait_for(leaf.logits)
    return outputs
