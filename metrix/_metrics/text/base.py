"""What the text metrics share: a sum of each row's counts, and a check for unspaced scripts."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from metrix._core.metric import Metric
from metrix.accumulators import Average
from metrix.inputs._causes import Cause
from metrix.inputs._texts import TextRows, Texts

# Scripts without spaces between words, each with how many characters make about one syllable:
# Chinese characters; Japanese kana; and Thai, Lao, Tibetan, Burmese and Khmer.
_UNSPACED = {
    re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"): 1,
    re.compile("[\u3041-\u30ff\uff66-\uff9f]"): 2,
    re.compile("[\u0e00-\u109f\u1780-\u17ff]"): 2.5,
}
_ANY_UNSPACED = re.compile(f"[{''.join(script.pattern[1:-1] for script in _UNSPACED)}]")
_SYLLABLES_OF_A_PHRASE = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Words(Texts):
    """Texts that are compared word by word, which a sentence without spaces defeats.

    Args:
        segmented: whether the caller vouches that spaces part the words in every script.
        remedy: what to do about such a sentence.
    """

    segmented: bool
    remedy: str

    def with_phrases(self, texts: Sequence[str], tokenize: Callable[[str], str] = str) -> list[int]:
        """The places of texts that are mostly in such a script, in pieces longer than words."""
        beyond_ascii = itertools.filterfalse(str.isascii, texts)
        if self.segmented or not _ANY_UNSPACED.search("".join(beyond_ascii)):
            return []
        return [
            place
            for place, text in enumerate(texts)
            if _ANY_UNSPACED.search(text) and _are_phrases(tokenize(text).split())
        ]

    def explain(self, cause: Cause) -> str:
        if cause is not Cause.BAD_LABEL or self.segmented:
            return super().explain(cause)
        return (
            "a reference in a script without spaces, such as Chinese, whose phrases would each "
            f"count as one word; {self.remedy}, or if spaces do part its words, pass "
            f"segmented=True. Or it had {super().explain(cause)}"
        )


def _are_phrases(words: Sequence[str]) -> bool:
    sizes = [sum(len(s.findall(word)) / per for s, per in _UNSPACED.items()) for word in words]
    unspaced = sum(size > 0 for size in sizes)
    return sum(sizes) >= max(_SYLLABLES_OF_A_PHRASE * unspaced, len(words) - unspaced, 1)


class FromTextCounts(Metric):
    """The base of metrics that are worked out from the sums, or the means, of `Texts.count`."""

    inputs: Texts
    higher_is_better = True
    value_range = (0.0, 1.0)
    _not_in_state = ("segmented",)

    def empty(self) -> Average:
        return Average.empty((self.inputs.width,))

    def summarize(self, rows: TextRows) -> Average:
        return Average.of(rows.counts, rows.weights)


def f_score(precision: float, recall: float, beta: float = 1) -> float:
    return precision * recall and (1 + beta**2) * precision * recall / (
        beta**2 * precision + recall
    )
