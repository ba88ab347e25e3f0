"""How much of a short answer, or how many of a sentence's entities, a model gets right."""

import collections
import dataclasses
import re

import numpy as np

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._metrics.text.base import FromTextCounts, Words
from metrix._metrics.text.errors import Normalize, Normalizer, normalizer_for
from metrix._util.trees import are_batches
from metrix._util.typing import ArrayLike, HostArray, Value
from metrix.accumulators import Average
from metrix.inputs._causes import Cause
from metrix.inputs._texts import BAD_HYPOTHESIS, BAD_REFERENCE, Corpus, Texts, is_missing, listed

_TAG = re.compile(r"O|[BIES](-.+)?")


@dataclasses.dataclass(frozen=True)
class _SharedWords(Words):
    """The best F1 of a hypothesis's words against those of a reference."""

    normalizer: Normalizer
    width = 1

    def count(self, corpus: Corpus) -> list[list[float]]:
        return [[self._best(found, wanted)] for found, wanted in corpus.rows()]

    def _best(self, hypothesis: str, references: list[str]) -> float:
        texts = list(map(self.normalizer, [hypothesis, *references]))
        if self.with_phrases(texts[1:]):
            return BAD_REFERENCE
        found, *wanted = (collections.Counter(text.split()) for text in texts)
        scores = (2 * (found & x).total() / (found + x).total() for x in wanted if x)
        return max(scores, default=float(not found))


@built_in()
@declared(without=["ignore_label"])
class TokenF1(FromTextCounts):
    """SQuAD's F1: that of an answer's words against its best reference's, as a mean over answers.

    An empty answer scores 1 if all of its references are empty, and otherwise 0.

    >>> metric = TokenF1()
    >>> metric.update([["the Nile", "Nile river"], "in May 1969"], ["Nile.", "1969"])
    >>> metric.get()
    ('token_f1', 0.75)
    """

    default_name = "token_f1"
    __normalize: Normalize = setting(default="squad", alias="normalize")
    __segmented: bool = setting(default=False, alias="segmented")

    def _configure(self) -> None:
        remedy = "pass normalize= a function that puts spaces between its words"
        normalizer = normalizer_for(self.__normalize)
        self.inputs = _SharedWords(normalizer, segmented=self.__segmented, remedy=remedy)

    def finalize(self, state: Average) -> Value:
        return float(state.value[0])


@dataclasses.dataclass(frozen=True)
class Tags(Texts):
    """A tag for each word. It counts the entities that are right, labelled and predicted."""

    width = 3

    def _encode(self, references: ArrayLike, hypotheses: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        if not (are_batches(references) and are_batches(hypotheses)):
            references = list(map(_as_lines, listed("labels", references)))
            hypotheses = list(map(_as_lines, listed("predictions", hypotheses)))
        return super()._encode(references, hypotheses)

    def count(self, corpus: Corpus) -> HostArray:
        table = np.zeros((len(corpus.hypotheses), self.width))
        for row, texts in enumerate(zip(corpus.references, corpus.hypotheses, strict=True)):
            labels, preds = (text.split("\n")[:-1] for text in texts)
            if len(labels) != len(preds):
                raise ValueError(
                    f"a sentence has {len(labels)} true tags and {len(preds)} predicted ones; pass "
                    "one of each for every word"
                )
            if not all(map(_TAG.fullmatch, labels)):
                table[row] = BAD_REFERENCE
            elif not all(map(_TAG.fullmatch, preds)):
                table[row] = BAD_HYPOTHESIS
            else:
                wanted, found = _entities(labels), _entities(preds)
                table[row] = len(wanted & found), len(wanted), len(found)
        return table

    def explain(self, cause: Cause) -> str:
        if cause not in (Cause.BAD_LABEL, Cause.BAD_PREDICTION):
            return cause.explanation
        return (
            f"a {'true' if cause is Cause.BAD_LABEL else 'predicted'} tag that is missing, or is "
            'neither "O" nor like "B-PER", with B, I, E or S; turn ids into tags, and drop padding'
        )


def _as_lines(tags: ArrayLike) -> str | None:
    if isinstance(tags, str):
        raise TypeError(f'pass a list of tags for each sentence, as in [["O"]]; got {tags!r:.60}')
    if not np.iterable(tags) and is_missing(tags):
        return None
    return "".join(f"{tag}\n" for tag in listed("a sentence's tags", tags))


def _entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, first word and last word, by the rules of CoNLL's script."""
    found: list[tuple[str, int, int]] = []
    for at, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if before[0] in "BI" and tag[0] in "IE" and before[2:] == tag[2:]:
            found[-1] = *found[-1][:2], at
        elif tag != "O":
            found.append((tag[2:], at, at))
    return set(found)


@built_in()
@declared(without=["ignore_label"])
class EntityF1(FromTextCounts):
    """The F1 of whole entities, pooled over their types, as seqeval gives it by default.

    Each row is a sentence's list of BIO or BIOES tags. An entity is right if its type and both of
    its ends are. An "I-" tag that continues no entity begins one. Without any entity, it reads 0.

    >>> metric = EntityF1()
    >>> metric.update([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "B-LOC"]])
    >>> metric.get()
    ('entity_f1', 0.5)
    """

    inputs = Tags()
    default_name = "entity_f1"

    def finalize(self, state: Average) -> Value:
        right, labelled, predicted = state.total.value
        return float(2 * right / (labelled + predicted or 1))

    def support(self, state: Average) -> Value:
        return float(state.total.value[1])
