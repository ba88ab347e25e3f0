"""How much of a reference summary a hypothesis covers."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.text.base import FromTextCounts, f_score
from metrix._util import checks
from metrix._util.extras import require
from metrix._util.typing import Value
from metrix.accumulators import Average
from metrix.inputs._texts import Corpus, Texts

Sentences = list[list[str]]

_VARIANTS = (*"123456789", "L", "Lsum")
_MEASURES = ("f1", "precision", "recall")
_MAX_WORD_PAIRS = 10**9
# These scripts put no spaces between words, so each of their characters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = (
    rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
)


@functools.cache
def _tokenizer(stem: bool) -> Callable[[str], list[str]]:
    words = require("regex", extra="text").compile(_TOKEN).findall
    if not stem:
        return lambda text: words(text.lower())
    porter = functools.lru_cache(2**16)(require("nltk.stem", extra="text").PorterStemmer().stem)
    return lambda text: [porter(word) if len(word) > 3 else word for word in words(text.lower())]


@dataclasses.dataclass(frozen=True)
class _RougeScores(Texts):
    """Each variant's score against the reference with its best F1."""

    variants: tuple[str, ...]
    measure: str
    stem: bool

    @property
    def width(self) -> int:
        return len(self.variants)

    def count(self, corpus: Corpus) -> list[list[float]]:
        return list(itertools.starmap(self._best_scores, corpus.rows()))

    def _best_scores(self, hypothesis: str, references: Sequence[str]) -> list[float]:
        tokenize = _tokenizer(self.stem)
        found, *wanted = (list(map(tokenize, x.split("\n"))) for x in (hypothesis, *references))
        best = (
            max((_scores(variant, each, found) for each in wanted), key=lambda scores: scores[0])
            for variant in self.variants
        )
        return [scores[_MEASURES.index(self.measure)] for scores in best]


def _scores(variant: str, reference: Sentences, hypothesis: Sentences) -> tuple[float, ...]:
    """The F1, the precision and the recall."""
    wanted, found = (list(itertools.chain(*each)) for each in (reference, hypothesis))
    order = int(variant) if variant.isdigit() else 1
    if variant == "L":
        shared = require("rapidfuzz.distance.LCSseq", extra="text").similarity(wanted, found)
    elif variant == "Lsum":
        if len(wanted) * len(found) > _MAX_WORD_PAIRS:
            raise ValueError(
                f"ROUGE-Lsum compares up to {_MAX_WORD_PAIRS:,} pairs of words in a row, and got "
                f'{len(wanted):,} x {len(found):,}; score shorter pieces, or use the variant "L"'
            )
        others = [(other, _places_of_words(other)) for other in hypothesis]
        covered = (
            line[place]
            for line in reference
            for place in {place for other in others for place in _common_places(line, *other)}
        )
        shared = _matches(covered, found)
    else:
        shared = _matches(_ngrams(wanted, order), _ngrams(found, order))
    precision, recall = (shared / max(len(each) - order + 1, 1) for each in (found, wanted))
    return f_score(precision, recall), precision, recall


def _ngrams(tokens: Sequence[str], order: int) -> Iterable[Hashable]:
    return zip(*(tokens[start:] for start in range(order)), strict=False)


def _matches(ours: Iterable[Hashable], theirs: Iterable[Hashable]) -> int:
    """How many items both have. One that repeats counts as often as the rarer side has it."""
    a, b = collections.Counter(ours), collections.Counter(theirs)
    return sum(min(a[each], b[each]) for each in a.keys() & b.keys())


def _places_of_words(line: Sequence[str]) -> dict[str, int]:
    """For each word, an integer with a bit for each of its places."""
    places: dict[str, int] = {}
    for place, word in enumerate(line):
        places[word] = places.get(word, 0) | 1 << place
    return places


def _common_places(a: Sequence[str], b: Sequence[str], in_b: dict[str, int]) -> Iterator[int]:
    """Where a longest common subsequence lies in `a`.

    There are often several, and the choice moves the score. RapidFuzz's is not rouge-score's. A row
    of the usual table is one integer, with a zero bit wherever the length grows (Hyyrö, 2004).
    """
    rows = [whole := (1 << len(b)) - 1]
    for word in a:
        matched = rows[-1] & in_b.get(word, 0)
        rows.append(((rows[-1] + matched) | (rows[-1] - matched)) & whole)

    def length(i: int, j: int) -> int:
        return j - (rows[i] & ((1 << j) - 1)).bit_count()

    i, j = len(a), len(b) if rows[-1] != whole else 0
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            yield i
        elif length(i, j - 1) > length(i - 1, j):
            j -= 1
        else:
            i -= 1


def _variants(given: object) -> tuple[str, ...]:
    each = given if isinstance(given, list | tuple) and given else [given]
    spelled = (str(x).lower().removeprefix("rouge").capitalize() for x in each)
    return tuple(dict.fromkeys(checks.choice("variants", x, _VARIANTS) for x in spelled))


@built_in()
@declared(without=["ignore_label"])
class ROUGE(FromTextCounts):
    """The overlap of n-grams or of the longest common subsequence, as a mean over the rows.

    The values are named "rouge/1", "rouge/L" and so on. On ASCII text they are those of Google's
    rouge-score. That drops all other letters, which count here; in Chinese, Japanese and Thai, each
    character is a token. Of several references, each row takes its best.

    >>> metric = ROUGE()
    >>> metric.update(["The cat drinks cold water."], ["the cat drinks milk"])
    >>> {name: round(value, 2) for name, value in metric.result().items()}
    {'rouge/1': 0.67, 'rouge/2': 0.57, 'rouge/L': 0.67}

    Args:
        variants: "1" to "9" count n-grams of that length, and "L" the longest common subsequence.
            "Lsum" finds that for each line apart, so put each sentence on a line of its own.
        measure: "f1", "precision" or "recall".
        stem: whether English words go through Porter's stemmer, as in results on CNN/DailyMail.
    """

    _variant_options = ("variants",)
    inputs = _RougeScores((), "f1", False)
    variants: str | int | Sequence[str | int] = setting(default=("1", "2", "L"), convert=_variants)
    measure: Literal["f1", "precision", "recall"] = setting(default="f1")
    stem: bool = setting(default=False)

    def _configure(self) -> None:
        _tokenizer(self.inputs.stem)  # This raises now if a package is missing.

    def finalize(self, state: Average) -> dict[str, Value]:
        return dict(zip(self.inputs.variants, state.value.tolist(), strict=True))
