"""Opens the models that a command names."""

import copy
import dataclasses
import functools
import importlib
import os
import re
import sys
from pathlib import Path

from metrix._cli import values
from metrix._cli.output import InputError
from metrix._models import Input, Model, as_model
from metrix._models.hugging_face import HUB
from metrix._models.recorded.model import SUFFIX
from metrix._util.extras import require

_SUFFIXES = (".onnx", ".gguf", SUFFIX)
_IMPORTABLE = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


@dataclasses.dataclass(frozen=True)
class Opened:
    """A model, the files that it came from, and what it declares of its inputs, if anything."""

    model: Model
    files: list[Path]
    stem: Path
    inputs: tuple[Input, ...] = ()

    @property
    def is_onnx(self) -> bool:
        return self.model.provider is not None

    def beside(self, ending: str) -> Path:
        """The default path of an output: by an ONNX file, or else in the current folder."""
        return self.stem.with_name(self.stem.name + ending)


def open_model(text: str, provider: str | None = None, *, is_baseline: bool = False) -> Opened:
    is_on_hub, path = text.startswith(HUB), values.path(text or ".")
    if path.suffix.lower() == SUFFIX and not is_baseline:
        raise InputError(f"{text} is a record, which serves only as compare's first model")
    if path.suffix.lower() == ".onnx":
        # Its warnings about a graph would go straight to the terminal.
        require("onnxruntime", extra="onnx").set_default_logger_severity(3)
    if is_on_hub or path.suffix.lower() in _SUFFIXES or (text and path.is_dir()):
        if not sys.stderr.isatty():  # Hugging Face's progress bars would fill a log.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        model = as_model(text if is_on_hub else path, provider)
        place = Path(path.name) if is_on_hub else path.resolve() if path.is_dir() else path
        # The dot in a name such as Qwen2.5-0.5B starts no suffix.
        stem = place.with_suffix("") if path.suffix.lower() in _SUFFIXES else place
        settings = sorted(path.glob("*.json")) if path.is_dir() else []
        return Opened(model, [*model.files, *settings], stem, model.inputs)
    if (match := _IMPORTABLE.fullmatch(text)) is None or match[1].endswith(".py"):
        raise InputError(
            f"{text!r} is not a model: give file.onnx, file.gguf, a Hugging Face folder or "
            "hf://name, or package.module:name for the callable `name` in package/module.py"
        )
    return _imported(match[1], match[2], provider)


def _imported(module_name: str, name: str, provider: str | None) -> Opened:
    # `python -m metrix` finds modules in the current folder, and `metrix` should too.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"can't import {module_name}: {type(error).__name__}: {error}") from error
    try:
        model = functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise InputError(f"{module_name}:{name}: {error}") from None
    if isinstance(model, type) or not callable(model):
        kind = "class" if isinstance(model, type) else type(model).__name__
        raise InputError(f"{module_name}:{name} is a {kind}; name a callable that takes a batch")
    source = getattr(module, "__file__", None)
    opened = copy.copy(as_model(model, provider))
    opened.title = f"{module_name}:{name}"
    return Opened(opened, [Path(source)] if source else [], Path(name))
