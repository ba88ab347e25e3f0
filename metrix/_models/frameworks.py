"""Runs PyTorch and Flax NNX modules in evaluation mode, and leaves them as they were.

Neither library is imported here: a model can only hold modules of one that is already loaded.
Equinox and Flax linen modules need nothing, since calling them cannot change them.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from metrix._engine.tensors import Tensor, is_tensor
from metrix._models.base import Forward, Handle, Model, Outputs
from metrix._models.references import reachable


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
        parts = [part for each in torch_tensors(module) for part in _stored_parts(each)]
        # Tied weights share an address. A tensor whose values are not in memory has none.
        sizes = {(it.device, it.data_ptr() or id(it)): _nbytes(it) for it in parts}
        # A module that shows no tensors may still have weights, so its size is unknown.
        return sum(sizes.values()) if sizes else None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch every submodule to evaluation mode and gradients off, until the block ends."""
        with contextlib.ExitStack() as undo:
            if self._torch and self.of_torch:
                undo.enter_context(self._torch.no_grad())
            modules = [each for root in self.of_torch for each in root.modules()]
            undo.callback(_set_modes, [(each, _is_training(each)) for each in modules])
            _set_modes([(each, False) for each in modules])
            for flags in self._nnx_flags:
                for name in ("deterministic", "use_running_average"):
                    if flags.get(name, True) is not True:
                        undo.callback(flags.update, {name: flags[name]})
                        flags[name] = True
            yield


def _is_training(module: Any) -> bool:
    return bool(getattr(module, "training", False))  # A frozen TorchScript module has no mode.


def _set_modes(modes: Sequence[tuple[Any, bool]]) -> None:
    """Put each module in its mode, parents first, by its own methods, which may clear a cache."""
    for module, is_training in modes:
        if _is_training(module) != is_training:
            # What `torch.export` gives runs in the mode that it was exported in, and refuses these.
            with contextlib.suppress(NotImplementedError):
                if all(_switches_modes(each.__class__) for each in module.modules()):
                    (module.train if is_training else module.eval)()
            module.training = is_training


@functools.lru_cache(maxsize=1024)
def _switches_modes(cls: Any) -> bool:
    """Whether `train` and `eval` are as PyTorch means them. Some classes name their loops so."""
    train, evaluate = (
        list(inspect.signature(method).parameters.values())[1:] for method in (cls.train, cls.eval)
    )
    return bool(train) and all(
        isinstance(it.default, bool) or it.name in ("mode", "args", "kwargs")
        for it in train + evaluate
    )


def torch_tensors(module: Any) -> Iterator[Tensor]:
    """The tensors that a PyTorch module runs on, its parameters first. Some come twice."""
    torch = sys.modules["torch"]
    held = [*module.parameters(), *module.buffers()]
    for each in module.modules():
        if isinstance(each, torch.jit.ScriptModule):
            held += _script_values(each)
        elif next(each.parameters(recurse=False), None) is None:
            # A module with parameters derives its plain tensors from them, as in weight norm.
            held += (x for x in vars(each).values() if is_tensor(x) or _is_packed(x))
    # Other libraries' quantized layers show some of their tensors only in the state dict.
    if not any(map(_is_packed, held)):
        held += module.state_dict(keep_vars=True).values()
    return _unpacked(held)


def _script_values(module: Any) -> list[Any]:
    """A TorchScript module's attributes, and the weights that freezing has moved into its code."""
    members = sys.modules["torch"]._C._jit_debug_module_iterators(module._c)
    held = [value for _, value in members["named_attributes"]]
    with contextlib.suppress(AttributeError, RuntimeError):  # A container has no code.
        outputs = (node.output() for node in module.graph.findAllNodes("prim::Constant"))
        kinds = ("TensorType", "ListType", "ClassType")
        held += [it.toIValue() for it in outputs if it.uses() and it.type().kind() in kinds]
        held += [it.t("value") for it in module.graph.findAllNodes("prim::ConstantMKLDNNTensor")]
    return held


def _is_packed(value: Any) -> bool:
    """Whether it is one of the opaque objects that PyTorch's quantized layers keep weights in."""
    return type(value) is sys.modules["torch"].ScriptObject and value._has_method("__getstate__")


def _unpacked(held: object) -> Iterator[Tensor]:
    for leaf in jax.tree.leaves(held):
        if is_tensor(leaf):
            yield leaf
        elif _is_packed(leaf):
            is_linear = leaf._type().name() == "LinearPackedParamsBase"
            for each in _unpacked(leaf.__getstate__()[0]):
                # A matrix that is packed in float16 is shown in float32, and takes float32 inputs.
                is_halved = is_linear and each.ndim > 1 and each.is_floating_point()
                yield each.half().view(sys.modules["torch"].int16) if is_halved else each


def _nbytes(tensor: Tensor) -> int:
    """Quantized types under 8 bits count a byte for each value, but their storage is packed."""
    return int(min(tensor.nbytes, tensor.untyped_storage().nbytes()))


def _stored_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a sparse one, or a subclass such as torchao's packed weights."""
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if str(tensor.layout) in ("torch.sparse_csr", "torch.sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if str(tensor.layout) in ("torch.sparse_csc", "torch.sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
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
