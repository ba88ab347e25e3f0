"""How many edits turn a hypothesis into its reference, or whether it needs any."""

import dataclasses
import math
import re
import string
import sys
import unicodedata
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.text.base import FromTextCounts, Words
from metrix._metrics.text.tokens import Tokens
from metrix._util import checks
from metrix._util.extras import require
from metrix._util.typing import HostArray, Value
from metrix.accumulators import Average
from metrix.inputs._texts import BAD_REFERENCE, Corpus, Texts

Normalizer: TypeAlias = Callable[[str], str]
Normalize: TypeAlias = Literal["basic", "squad"] | Normalizer | None
Splitter: TypeAlias = Callable[[Sequence[str]], Sequence[Sequence[str]]]

# For less text than this, array operations cost more than they save.
_FEWEST_CHARACTERS = 30_000
_NO_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _basic(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join("".join(c for c in folded if unicodedata.category(c)[0] != "P").split())


def _squad(text: str) -> str:
    bare = text.lower().translate(_NO_ASCII_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", bare).split())


def normalizer_for(normalize: Normalize) -> Normalizer:
    known: dict[Normalize, Normalizer] = {None: str, "basic": _basic, "squad": _squad}
    return normalize if callable(normalize) else known[checks.choice("normalize", normalize, known)]


@dataclasses.dataclass(frozen=True)
class _Edits(Words):
    """The edit distance, and the reference's length."""

    normalizer: Normalizer
    split: Splitter
    distance: Callable[[Sequence[str], Sequence[str]], int]
    width = 2
    _takes_several_references = False

    def count(self, corpus: Corpus) -> HostArray:
        texts, rows = corpus.references + corpus.hypotheses, len(corpus.references)
        texts = texts if self.normalizer is str else list(map(self.normalizer, texts))
        pieces, table = self.split(texts), np.empty((rows, 2))
        table[:, 0] = np.fromiter(map(self.distance, pieces[:rows], pieces[rows:]), int, rows)
        table[:, 1] = np.fromiter(map(len, pieces), int, rows)
        for row in self.with_phrases(texts[:rows]):
            table[row] = BAD_REFERENCE
        return table


def _words(texts: Sequence[str]) -> Sequence[Sequence[str]]:
    # Unicode must have a character for each word.
    if _FEWEST_CHARACTERS < sum(map(len, texts)) < sys.maxunicode:
        return Tokens.of_words(texts).as_strings()
    return list(map(str.split, texts))


def _characters(texts: Sequence[str]) -> list[str]:
    return list(map(str.strip, texts))


def _edits(normalize: Normalize, split: Splitter, segmented: bool) -> _Edits:
    distance = require("rapidfuzz.distance.Levenshtein", extra="text").distance
    return _Edits(normalizer_for(normalize), split, distance, segmented=segmented, remedy="use CER")


class ErrorRate(FromTextCounts):
    """The base of `WER` and `CER`. As in jiwer, empty references give the count of insertions."""

    higher_is_better = False
    value_range = (0, math.inf)
    _broken_value = 1

    def finalize(self, state: Average) -> Value:
        edits, length = state.total.value
        return float(edits / (length or 1))


@built_in("word_error_rate")
@declared(without=["ignore_label"])
class WER(ErrorRate):
    """The words substituted, deleted and inserted, over the words of all references.

    Words are what white space separates, so for scripts without spaces, use `CER`. Many insertions
    take the rate above 1.

    >>> metric = WER()
    >>> metric.update(["open the gate", "stop"], ["open the gate", "shop"])
    >>> metric.get()
    ('wer', 0.25)
    """

    __normalize: Normalize = setting(default=None, alias="normalize")
    __segmented: bool = setting(default=False, alias="segmented")

    def _configure(self) -> None:
        self.inputs = _edits(self.__normalize, _words, self.__segmented)


@built_in("character_error_rate")
@declared(without=["ignore_label"])
class CER(ErrorRate):
    """The characters substituted, deleted and inserted, over the characters of all references.

    A character is a Unicode code point. Spaces count, except at the ends.

    >>> metric = CER(normalize="basic")
    >>> metric.update(["Stop!"], ["shop"])
    >>> metric.get()
    ('cer', 0.25)
    """

    __normalize: Normalize = setting(default=None, alias="normalize")

    def _configure(self) -> None:
        self.inputs = _edits(self.__normalize, _characters, segmented=True)


@dataclasses.dataclass(frozen=True)
class _Equality(Texts):
    normalizer: Normalizer
    width = 1

    def count(self, corpus: Corpus) -> list[list[bool]]:
        normalized = self.normalizer
        return [[normalized(found) in map(normalized, wanted)] for found, wanted in corpus.rows()]


@built_in()
@declared(without=["ignore_label"])
class ExactMatch(FromTextCounts):
    """The share of hypotheses that equal one of their references.

    >>> metric = ExactMatch(normalize="squad")
    >>> metric.update([["the Nile", "Nile river"], "1969"], ["Nile.", "1970"])
    >>> metric.get()
    ('exact_match', 0.5)
    """

    default_name = "exact_match"
    __normalize: Normalize = setting(default=None, alias="normalize")

    def _configure(self) -> None:
        self.inputs = _Equality(normalizer_for(self.__normalize))

    def finalize(self, state: Average) -> Value:
        return float(state.value[0])
