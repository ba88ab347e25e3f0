"""Reads documents, and cuts their tokens into windows for a language model."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metrix._data.batch import Batch
from metrix._data.source import Source, Tokenizer
from metrix._engine.padding import padded_size
from metrix._util.files import PathLike
from metrix._util.text import listing

JSON_LINES = (".jsonl", ".ndjson")
_PIECE = 2**16  # About so many characters are tokenized at a time.
# No usual tokenizer joins two words, so a text that is cut between them has the same tokens.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_CHARACTERS_PER_TOKEN = 4


class Document(NamedTuple):
    """A text in pieces, and about how many characters it has."""

    pieces: Iterable[str]
    size: int


@dataclasses.dataclass(frozen=True)
class TextBatches(Source):
    """See `metrix.text_batches`."""

    texts: PathLike | Sequence[str]
    tokenizer: Tokenizer = dataclasses.field()
    length: int
    key: str

    @property
    def description(self) -> str:  # type: ignore[override]
        is_path = isinstance(self.texts, str | os.PathLike)
        what = self.texts if is_path else f"{len(self.texts):,} texts"  # type: ignore[arg-type]
        return f"{what}, in windows of {self.length} tokens from {self.tokenizer.name}"

    def __iter__(self) -> Iterator[Batch]:
        """A batch has as many windows as fit into `length` tokens, so short texts share one."""
        waiting: list[tuple[int, list[int]]] = []
        for window in self._windows():
            if waiting and (len(waiting) + 1) * self._width([*waiting, window]) > self.length:
                yield self._batch(waiting)
                waiting = []
            waiting.append(window)
        if not waiting:
            raise ValueError(
                f"{self.description}: no text has two tokens, so there is nothing to predict; give "
                "a longer one"
            )
        yield self._batch(waiting)

    def _width(self, windows: Sequence[tuple[int, list[int]]]) -> int:
        return min(self.length, padded_size(max(len(ids) for _, ids in windows)))

    def _batch(self, windows: Sequence[tuple[int, list[int]]]) -> Batch:
        ids, mask = np.zeros((2, len(windows), self._width(windows)), np.int64)
        for row, (_, tokens) in enumerate(windows):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        clusters = np.array([cluster for cluster, _ in windows])
        return Batch({"input_ids": ids, "attention_mask": mask}, cluster=clusters)

    def _windows(self) -> Iterator[tuple[int, list[int]]]:
        """Each window's cluster and its tokens."""
        documents = self._documents()
        first, second = next(documents, None), next(documents, None)
        if first and not second:
            # A block bootstrap's blocks grow with the cube root of the length of the series.
            count = first.size / _CHARACTERS_PER_TOKEN / self.length
            together = max(2, round(count ** (1 / 3)))
            yield from ((at // together, ids) for at, ids in enumerate(self._cut(first)))
        elif first and second:
            for number, document in enumerate(x for xs in ([first, second], documents) for x in xs):
                yield from ((number, ids) for ids in self._cut(document))

    def _cut(self, document: Document) -> Iterator[list[int]]:
        start, encode, waiting = self.tokenizer.start, self.tokenizer.encode, list[int]()
        room = self.length - len(start)
        for number, piece in enumerate(_between_words(document.pieces)):
            # Some tokenizers add a space to the start of a text, which a later piece is not.
            waiting += encode("a" + piece)[len(encode("a")) :] if number else encode(piece)
            whole = len(waiting) // room * room
            yield from ([*start, *waiting[at : at + room]] for at in range(0, whole, room))
            waiting = waiting[whole:]
        if waiting and len(start) + len(waiting) > 1:
            yield [*start, *waiting]

    def _documents(self) -> Iterator[Document]:
        if not isinstance(self.texts, str | os.PathLike):
            yield from (Document([text], len(text)) for text in self.texts)
            return
        for path in files_in(Path(self.texts)):
            if path.suffix.lower() in JSON_LINES:
                yield from (Document([text], len(text)) for text in _entries(path, self.key))
            else:
                yield Document(_read(path, by_line=False), path.stat().st_size)


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = (each for each in path.rglob("*") if each.is_file())
    return sorted(x for x in inside if not any(n[0] == "." for n in x.relative_to(path).parts))


def _read(path: Path, *, by_line: bool) -> Iterator[str]:
    not_text = ValueError(f"{path} is not text in UTF-8; save it in that encoding")
    with path.open(encoding="utf-8-sig") as file:
        try:
            for piece in file if by_line else iter(lambda: file.read(_PIECE), ""):
                if "\0" in piece:
                    raise not_text
                yield piece
        except UnicodeDecodeError:
            raise not_text from None


def _entries(path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(_read(path, by_line=True), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except ValueError:
            raise ValueError(f"{path}, line {number}: not JSON; write one object a line") from None
        if not isinstance(text := entry.get(key) if isinstance(entry, dict) else entry, str):
            keys = f" among {listing(entry)}" if isinstance(entry, dict) else ""
            raise ValueError(
                f"{path}, line {number}: has no text under {key!r}; name its key{keys} with key="
            )
        yield text


def _between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only before the space between two words."""
    waiting = ""
    for piece in pieces:
        if waiting and (gap := _LAST_GAP.match(piece)):
            yield waiting + gap[0]
            waiting, piece = "", piece[gap.end() :]
        waiting += piece
    yield waiting
