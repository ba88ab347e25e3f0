"""Tokenizers of other libraries as a `Tokenizer`, and the check that two of them agree."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from metrix._data.source import Tokenizer
from metrix._util.extras import require
from metrix._util.messages import explaining


def of_library(given: Any, name: str | None = None) -> Tokenizer:
    """One of transformers or of tokenizers, or a function from a text to its ids."""
    name = name or getattr(given, "name_or_path", None) or f"a {type(given).__name__}"
    if not hasattr(given, "encode"):
        return Tokenizer(name, lambda text: list(map(int, given(text))))

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        # Without this, transformers warns that a document is longer than the model's context.
        quiet = {"verbose": False} if hasattr(given, "model_max_length") else {}
        found = given.encode(text, add_special_tokens=add_special_tokens, **quiet)
        return list(getattr(found, "ids", found))

    if getattr(given, "truncation", None) or getattr(given, "padding", None):
        raise ValueError(
            "the tokenizer would cut or pad each document; call its no_truncation() and "
            "no_padding() first"
        )
    marked, first = encode("a", add_special_tokens=True), encode("a")[0]
    return Tokenizer(name, encode, given.decode, tuple(marked[: marked.index(first)]))


def in_folder(folder: Path, name: str) -> Tokenizer | None:
    """The one that Hugging Face's files in a folder describe, if they do."""
    if not any((folder / x).is_file() for x in ("tokenizer.json", "tokenizer_config.json")):
        return None
    auto = require("transformers", extra="transformers").AutoTokenizer
    with explaining(f"the tokenizer in {folder} can't be loaded"):
        loaded = auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    return of_library(loaded, name)


class TokenSample(NamedTuple):
    """Some of the data as text, and the ids that the tokenizer called `name` gives for it.

    Runtimes differ on whether a text gets a start token. All models get the same ids in any case,
    so that is not compared.
    """

    name: str
    text: str
    ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, ids: list[int]) -> Self | None:
        if tokenizer.decode is None:
            return None
        text = tokenizer.decode([each for each in ids if each not in tokenizer.start])
        return cls(tokenizer.name, text, list(tokenizer.encode(text)))

    def check(self, others: Iterable[Tokenizer]) -> None:
        for other in others:
            if list(other.encode(self.text)) != self.ids:
                raise ValueError(
                    f"the tokenizers of {self.name} and {other.name} disagree on this text, so "
                    "the models' tokens don't line up; compare copies of one model"
                )
