"""A GGUF file as a model, which llama.cpp runs."""

import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metrix._data.outputs import on_host
from metrix._data.padding import attended
from metrix._data.source import Tokenizer
from metrix._models.base import Model, ModelInputs, Outputs, check_length
from metrix._util.extras import require
from metrix._util.messages import explaining

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model that llama.cpp has split, or else this one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)] or [name]


class GgufModel(Model):
    """Takes token ids, alone or as a dict's "input_ids", and returns every position's logits."""

    predicts_tokens = gives_new_arrays = True

    def __init__(self, path: Path, title: str) -> None:
        self.files, self.title = [path.with_name(name) for name in parts_of(path.name)], title
        self._size = sum(each.stat().st_size for each in self.files)
        self._running: Any = None
        self._vocabulary = self._loaded(vocab_only=True)

    def __call__(self, inputs: ModelInputs) -> Outputs:
        ids = on_host(inputs["input_ids"] if isinstance(inputs, Mapping) else inputs)
        count, facts = self._vocabulary.n_vocab(), self._vocabulary.metadata
        is_text = np.ones(ids.shape, bool) if (mask := attended(inputs)) is None else mask
        tokens = ids[is_text]
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or ((tokens < 0) | (tokens >= count)).any():
            raise ValueError(
                f"{self.title} takes ids below {count:,}, shaped (sequences, tokens); make them "
                "with its own tokenizer, as metrix.text_batches does"
            )
        check_length(
            self, ids.shape[1], facts.get(f"{facts['general.architecture']}.context_length")
        )
        if self._running is None or self._running.n_ctx() < ids.shape[1]:
            self.close()
            self._running = self._loaded(n_ctx=max(ids.shape[1], 512), logits_all=True)
        logits = np.zeros((*ids.shape, count), np.float32)
        for row, kept in enumerate(is_text):
            self._running.reset()
            with explaining(f"{self.title} failed on a batch"):
                self._running.eval(ids[row, kept].tolist())
            logits[row, kept] = self._running.scores[: kept.sum()]
        return logits

    def weight_bytes(self, inputs: ModelInputs = None) -> int:
        return self._size

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        own = self._vocabulary
        # Hugging Face's tokenizers, too, read "<s>" in a text as the special token.
        plain = Tokenizer(
            self.title,
            lambda text: own.tokenize(text.encode(), add_bos=False, special=True),
            lambda ids: own.detokenize(ids, special=True).decode(errors="replace"),
        )
        marked = own.tokenize(b"a", add_bos=True)
        return dataclasses.replace(plain, start=tuple(marked[: marked.index(plain.encode("a")[0])]))

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _loaded(self, **options: object) -> Any:
        llama = require("llama_cpp", extra="gguf").Llama
        try:
            # Even when quiet, it warns that a vocabulary alone has no context.
            with contextlib.redirect_stderr(io.StringIO()):
                return llama(str(self.files[0]), verbose=False, **options)
        except ValueError:
            raise ValueError(
                f"llama.cpp can't load {self.title}: it is damaged, cut short, or of a kind that "
                "is newer than llama-cpp-python; get the file again, or upgrade that"
            ) from None
