"""BLEU and chrF of a whole corpus, as sacreBLEU gives them but from 0 to 1."""

import dataclasses
import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.text.base import FromTextCounts, Words, f_score
from metrix._metrics.text.ngrams import num_ngrams, shared_ngrams
from metrix._metrics.text.tokens import Tokens
from metrix._util import checks
from metrix._util.extras import require
from metrix._util.typing import HostArray, Value
from metrix.accumulators import Average
from metrix.inputs._texts import BAD_REFERENCE, Corpus, Texts

_FOR_UNSPACED = 'pass tokenizer="zh" for Chinese or "char" for the others'
_MAX_ORDER = 16
# For less text than this, sacreBLEU's own 13a is quicker than array operations.
_FEWEST_CHARACTERS = 600


@functools.cache
def _tokenizer(name: str) -> Callable[[str], str]:
    """Some tokenizers download a model, so none is made before there is text for it."""
    tokenizer: Callable[[str], str] = (
        require("sacrebleu", extra="text").BLEU(tokenize=name).tokenizer
    )
    return tokenizer


@dataclasses.dataclass(frozen=True)
class _BleuCounts(Words):
    """Both lengths, the matching n-grams of each order, and all n-grams of each order."""

    tokenizer: str
    lowercase: bool
    max_order: int

    @property
    def width(self) -> int:
        return 2 + 2 * self.max_order

    def count(self, corpus: Corpus) -> HostArray:
        rows, given = len(corpus.hypotheses), corpus.hypotheses + corpus.references
        texts = list(map(str.rstrip, map(str.lower, given) if self.lowercase else given))
        tokenize = _tokenizer(self.tokenizer)
        if self.tokenizer == "13a" and corpus.num_characters > _FEWEST_CHARACTERS:
            tokens = Tokens.of_words(texts, as_13a=True)
        else:
            tokens = Tokens.of_lists(tokenize(text).split() for text in texts)
        found, wanted = tokens.lengths[:rows], tokens.lengths[rows:]
        counts = np.array(corpus.num_references)
        owners = np.arange(rows).repeat(counts)
        closest = wanted[np.lexsort([wanted, abs(wanted - found[owners]), owners])]
        table, orders = np.empty((rows, self.width)), self.max_order
        table[:, 0], table[:, 1] = found, closest[counts.cumsum() - counts]
        table[:, 2:-orders] = shared_ngrams(tokens, corpus.num_references, orders)
        table[:, -orders:] = num_ngrams(found, orders)
        for reference in self.with_phrases(texts[rows:], tokenize):
            table[owners[reference]] = BAD_REFERENCE
        return table


@built_in()
@declared(without=["ignore_label"])
class BLEU(FromTextCounts):
    """The geometric mean of the corpus's n-gram precisions, with a penalty if it is too short.

    The defaults are sacreBLEU's, so 100 times the value is the score that papers report. Pass text
    that is not tokenized. A row may have a list of references.

    >>> metric = BLEU()
    >>> metric.update(["owls hunt mice after dark too"], ["owls hunt mice after dark"])
    >>> round(metric.get()[1], 4)
    0.8187

    Args:
        tokenizer: one of sacreBLEU's. "13a" splits only at spaces and punctuation, so use "zh" for
            Chinese, and "char" for other scripts without spaces. "none" splits at spaces alone.
        lowercase: whether letter case is ignored.
        max_order: the length of the longest n-grams.
        smoothing: what an order without any match counts as: "exp", "floor", "add-k" or "none",
            as in sacreBLEU.
    """

    inputs = _BleuCounts("13a", False, 4, segmented=False, remedy=_FOR_UNSPACED)
    tokenizer: str = setting(default="13a")
    lowercase: bool = setting(default=False)
    max_order: int = setting(default=4, least=1, most=_MAX_ORDER)
    smoothing: Literal["exp", "floor", "add-k", "none"] = setting(default="exp")
    segmented: bool = setting(default=False)

    def _configure(self) -> None:
        known = require("sacrebleu", extra="text").BLEU.TOKENIZERS
        checks.choice("tokenizer", self.inputs.tokenizer, known)

    def finalize(self, state: Average) -> Value:
        (length, closest, *counts), orders = state.total.value.tolist(), self.inputs.max_order
        # sacreBLEU takes only whole lengths, which weighted ones are not. Equal ones cost nothing.
        precision = require("sacrebleu", extra="text").BLEU.compute_bleu(
            counts[:orders], counts[orders:], 1, 1, self.smoothing, max_ngram_order=orders
        )
        brevity_penalty = math.exp(min(1 - closest / length, 0)) if length else 0
        return min(float(precision.score) / 100, 1.0) * brevity_penalty


@dataclasses.dataclass(frozen=True)
class _ChrfCounts(Texts):
    """For each order, the n-grams of the hypothesis, of its best reference, and of both."""

    char_order: int
    word_order: int
    beta: float
    lowercase: bool

    @property
    def width(self) -> int:
        return 3 * (self.char_order + self.word_order)

    def count(self, corpus: Corpus) -> list[list[float]]:
        pairs = [found for found, wanted in corpus.rows() for _ in wanted] + corpus.references
        words = [(text.lower() if self.lowercase else text).split() for text in pairs]
        table = _overlap(Tokens.of_characters(list(map("".join, words))), self.char_order)
        if self.word_order:
            parts = ([part for word in each for part in _without_mark(word)] for each in words)
            table = np.hstack([table, _overlap(Tokens.of_lists(parts), self.word_order)])
        counts = iter(table.tolist())
        return [max(itertools.islice(counts, n), key=self.score) for n in corpus.num_references]

    def score(self, counts: Sequence[float]) -> float:
        orders = zip(counts[::3], counts[1::3], counts[2::3], strict=True)
        rates = [(both / ours, both / theirs) for ours, theirs, both in orders if ours and theirs]
        precision, recall = (
            sum(each[side] for each in rates) / (len(rates) or 1) for side in (0, 1)
        )
        return f_score(precision, recall, self.beta)


def _overlap(pairs: Tokens, max_order: int) -> HostArray:
    """chrF's three counts of each order, for some hypotheses and then as many references."""
    ours, theirs = num_ngrams(pairs.lengths, max_order).reshape(2, -1, max_order)
    both = shared_ngrams(pairs, [1] * len(ours), max_order)
    return np.stack([ours * (theirs > 0), theirs, both], axis=-1).reshape(len(ours), -1)


def _without_mark(word: str) -> Sequence[str]:
    """chrF++ parts one punctuation mark from a word: its last character, or else its first."""
    cut = -1 if word[-1] in string.punctuation else int(word[0] in string.punctuation)
    return [part for part in (word[:cut], word[cut:]) if part]


@built_in()
@declared(without=["ignore_label"])
class ChrF(FromTextCounts):
    """The F-score of the corpus's character n-grams, which needs no tokenizer in any script.

    The defaults are sacreBLEU's, so 100 times the value is the score that papers report. Of several
    references, each row takes its best.

    >>> metric = ChrF(char_order=2)
    >>> metric.update(["owls"], ["owl"])
    >>> round(metric.get()[1], 4)
    0.7522

    Args:
        char_order: the length of the longest character n-grams.
        word_order: the same for words. 2 gives chrF++.
        beta: how many times as much recall counts as precision.
        lowercase: whether letter case is ignored.
    """

    inputs = _ChrfCounts(6, 0, 2, False)
    char_order: int = setting(default=6, least=1, most=_MAX_ORDER)
    word_order: int = setting(default=0, least=0, most=_MAX_ORDER)
    beta: float = setting(default=2, least=0, most=1e100)
    lowercase: bool = setting(default=False)

    def finalize(self, state: Average) -> Value:
        return self.inputs.score(state.total.value.tolist())
