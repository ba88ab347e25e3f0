"""An ONNX file as a model, which onnxruntime runs."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from onnx import ModelProto, helper

from metrix._data.source import Tokenizer
from metrix._models import tokenizers
from metrix._models.base import Model, ModelInputs, Outputs
from metrix._models.hugging_face import folders_of
from metrix._models.onnx import decoder, file, saturation
from metrix._models.onnx.session import CPU, Session, find_provider
from metrix._util.files import PathLike
from metrix._util.messages import explaining, warn


class OnnxModel(Model):
    """Takes an array, a tuple of them in the graph's order, or a dict by input name.

    It returns a NumPy array, or a dict by name if the graph has several outputs. A quantized copy
    is held in `proto`, and keeps the `path` that it came from.
    """

    provider: str
    gives_new_arrays = True

    def __init__(
        self, path: PathLike, provider: str = CPU, proto: ModelProto | None = None
    ) -> None:
        self._path, self.provider, self._proto = Path(path).absolute(), provider, proto
        self.title = str(path) if proto is None else f"the quantized copy of {self._path.name}"
        model = file.read(Path(path), weights=False) if proto is None else proto
        self.inputs = file.inputs(model, self.title)
        self.outputs = [value.name for value in model.graph.output]
        with explaining(f"{path} can't be read as an ONNX model"):
            weights = file.weight_files(model, self._path)
        if missing := [each for each in weights if not each.exists()]:
            raise FileNotFoundError(f"{path} keeps its weights in {missing[0]}, which is missing")
        with explaining(f"{path} can't be read as an ONNX model"):
            self._weight_bytes = file.weight_bytes(model) - file.tied_bytes(model, self._path)
            self._may_saturate = saturation.has_unsafe_weights(model, self._path)
        self.files, self.is_in_files = [self._path, *weights], proto is None
        self.predicts_tokens = any(decoder.is_past(each.name) for each in self.inputs)
        self.metadata = {each.key: each.value for each in model.metadata_props}
        self._rounds_inputs = any(
            node.op_type.endswith("QuantizeLinear") for node in model.graph.node
        )

    def __repr__(self) -> str:
        return f"OnnxModel({self.title})"

    def __call__(self, inputs: ModelInputs) -> Outputs:
        if self._rounds_inputs and any(map(_has_nan, jax.tree.leaves(inputs))):
            warn(f"{self.title} was given NaN, which int8 cannot hold; ignore those rows' answers")
        return self.answer(self._session.run(inputs))

    @property
    def notes(self) -> tuple[str, ...]:
        if not (self._may_saturate and self.provider == CPU and saturation.kernels_saturate()):
            return ()
        return (
            f"{self.title} has 8-bit weights, which can overflow in onnxruntime on this "
            "processor, so it may do better on one with VNNI; to run it here, quantize it here.",
        )

    def weight_bytes(self, inputs: ModelInputs = None) -> int:
        return self._weight_bytes

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        found = (tokenizers.in_folder(folder, self.title) for folder in folders_of(self._path))
        return next(filter(None, found), None)

    def close(self) -> None:
        vars(self).pop("_session", None)

    def on(self, provider: str) -> Model:
        provider = find_provider(provider)
        return self if provider == self.provider else self.copy(provider, self._proto)

    def save(self, path: PathLike, metadata: Mapping[str, str] | None = None) -> None:
        target = Path(path)
        if target.exists() and any(each.exists() and target.samefile(each) for each in self.files):
            raise FileExistsError(f"{path} holds the float model; save under another name")
        model = self.loaded()
        helper.set_model_props(model, {**self.metadata, **(metadata or {})})
        file.write(model, target)

    def copy(self, provider: str, proto: ModelProto | None) -> "OnnxModel":
        """The file on `provider`, or with `proto` in place of its graph."""
        model = OnnxModel(self._path, provider, proto)
        model.files = self.files
        return model

    def answer(self, results: dict[str, Any]) -> Outputs:
        """What a call returns, given the graph's outputs by name."""
        if len(self.outputs) == 1:
            return results[self.outputs[0]]
        return {name: results[name] for name in self.outputs}

    def loaded(self) -> ModelProto:
        return file.read(self._path, weights=True) if self._proto is None else self._proto

    @functools.cached_property
    def _session(self) -> Session:
        for note in self.notes:
            warn(note)
        # onnxruntime reads weights only from the folder that the model's file really lies in.
        folder = self._path.resolve().parent
        if self._proto is None and all(it.resolve().is_relative_to(folder) for it in self.files):
            return Session(self._path, self.inputs, self.title, self.provider)
        return Session(self.loaded(), self.inputs, self.title, self.provider)


def _has_nan(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and bool((leaf != leaf).any())
