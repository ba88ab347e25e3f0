"""A Hugging Face folder as a model, which transformers runs. Code in the folder never runs."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metrix._data.source import Tokenizer
from metrix._models import tokenizers
from metrix._models.base import Model, ModelInputs, Outputs, check_length
from metrix._models.gguf import parts_of
from metrix._models.pytorch import TorchModel
from metrix._util.extras import require
from metrix._util.messages import explaining
from metrix._util.text import listing

HUB = "hf://"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_OTHER_COPIES = ("*/*", "consolidated*")  # Repositories keep these for other runtimes.
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def downloaded(name: str, *, weights: bool = True) -> Path:
    """The folder of "hf://owner/model", or the file of "hf://owner/model/file", in the cache."""
    hub = require("huggingface_hub", extra="hf")
    *parts, file = [*name.removeprefix(HUB).split("/", 2), "", ""][:3]
    repository, _, revision = "/".join(filter(None, parts)).partition("@")
    where = {"repo_id": repository, "revision": revision or None}
    with explaining(f"{name} can't be downloaded"):
        if file:
            paths = [hub.hf_hub_download(filename=each, **where) for each in parts_of(file)]
            return Path(paths[0])
        for pattern in _WEIGHTS:
            wanted = ["*.json", "*.txt", "*.model", *[pattern] * weights]
            folder = hub.snapshot_download(
                allow_patterns=wanted, ignore_patterns=list(_OTHER_COPIES), **where
            )
            if not weights or any(Path(folder).glob(pattern)):
                break
    return Path(folder)


def folders_of(export: Path) -> list[Path]:
    """Where an exported model's settings may lie. The hub keeps exports in a sub-folder "onnx"."""
    folder = export.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def _weights_in(folder: Path) -> list[Path]:
    """The files that transformers loads. Other copies of the weights may lie beside them."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with explaining(f"{index} is damaged"):
                names = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / each for each in sorted(set(names))]
    return []


class HuggingFaceModel(Model):
    """It is loaded on first use. Its size is that of its files, whatever loading makes of them."""

    gives_new_arrays = True

    def __init__(self, folder: Path, title: str) -> None:
        self._folder, self.title, self._loaded_bytes = folder, title, 0
        self.files = _weights_in(folder)
        if not (self.files and (folder / "config.json").is_file()):
            raise ValueError(
                f"{title} is no Hugging Face model, which has a config.json and weights such as "
                "model.safetensors; name the folder that save_pretrained wrote"
            )
        self._library = require("transformers", extra="hf")
        require("torch", extra="hf")
        with explaining(f"{title} can't be loaded without running its own code, or is damaged"):
            self._config = self._library.AutoConfig.from_pretrained(folder, **_LOCAL)
        kind = next(iter(self._config.architectures or ()), "AutoModel")
        self._class = getattr(self._library, kind, self._library.AutoModel)
        generates = hasattr(self._class, "generate")
        self.predicts_tokens = generates and not self._config.is_encoder_decoder

    def __call__(self, inputs: ModelInputs) -> Outputs:
        if self.predicts_tokens and isinstance(inputs, Mapping) and "input_ids" in inputs:
            most = getattr(self._config, "max_position_embeddings", None)
            check_length(self, np.shape(inputs["input_ids"])[-1], most)
        return self._module(inputs)

    def weight_bytes(self, inputs: ModelInputs = None) -> int:
        return sum(file.stat().st_size for file in self.files)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return tokenizers.in_folder(self._folder, self.title)

    @property
    def notes(self) -> tuple[str, ...]:
        if self._loaded_bytes < 1.5 * self.weight_bytes():
            return ()
        return (
            f"{self.title} is ranked by its files' size. Loading widened it to "
            f"{self._loaded_bytes / 1e6:,.0f} MB, and its speed is that of the wider form.",
        )

    def close(self) -> None:
        vars(self).pop("_module", None)

    @functools.cached_property
    def _module(self) -> TorchModel:
        torch = require("torch", extra="hf")
        # Most CPUs have no arithmetic in 16 bits, and imitate it slowly.
        place: Any = {"device_map": "auto"} if torch.cuda.is_available() else {"dtype": "float32"}
        with explaining(f"{self.title} can't be loaded"):
            module, found = self._class.from_pretrained(
                self._folder, output_loading_info=True, **place, **_LOCAL
            )
        if missing := sorted(found["missing_keys"]):
            raise ValueError(
                f"{self.title} lacks the weights {listing(missing, 3)}, which would be random; "
                "save the whole model again"
            )
        module.config.use_cache = False
        model = TorchModel(module, takes_tensors=True)
        self._loaded_bytes = model.weight_bytes() or 0
        return model
