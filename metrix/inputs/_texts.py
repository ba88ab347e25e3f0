"""References and hypotheses as strings, which the host turns into a few numbers for each pair."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array

from metrix._util.trees import are_batches
from metrix._util.typing import ArrayLike, HostArray
from metrix.inputs._base import Encoder, Inputs, Rows, TracedBatch
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Arrays, Layout

# In place of its counts, a row that cannot be counted has one of these.
BAD_REFERENCE, BAD_HYPOTHESIS = -1, -2
# A batch is counted in parts of about this size, whose arrays fit the processor's cache.
_CHARACTERS_AT_ONCE = 2**18


class Corpus(NamedTuple):
    """Each row's hypothesis, all rows' references end to end, and how many each row has."""

    hypotheses: list[str]
    references: list[str]
    num_references: list[int]

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        references = iter(self.references)
        for hypothesis, count in zip(self.hypotheses, self.num_references, strict=True):
            yield hypothesis, list(itertools.islice(references, count))

    @property
    def num_characters(self) -> int:
        return sum(map(len, self.hypotheses)) + sum(map(len, self.references))

    def parts(self, rows: int) -> Iterator["Corpus"]:
        end = 0
        for start in range(0, len(self.hypotheses), rows):
            counts = self.num_references[start : start + rows]
            first, end = end, end + sum(counts)
            yield Corpus(self.hypotheses[start : start + rows], self.references[first:end], counts)


@dataclasses.dataclass(frozen=True)
class Texts(Inputs):
    """A hypothesis for each row, with one reference or a list of them. A subclass counts."""

    _takes_several_references: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many numbers `count` gives for a row."""

    @abc.abstractmethod
    def count(self, corpus: Corpus) -> ArrayLike:
        """The numbers of one or more rows. None is negative, unless a row's are `BAD_REFERENCE`."""

    @property
    def encoder(self) -> Encoder:
        return self._encode

    def _encode(self, references: ArrayLike, hypotheses: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        if are_batches(references) and are_batches(hypotheses):
            _check_lengths(references, hypotheses)
            batches = [self._encode(*pair)[0] for pair in zip(references, hypotheses, strict=True)]
            return batches, batches
        references, hypotheses = (
            listed("references", references),
            listed("hypotheses", hypotheses),
        )
        _check_lengths(references, hypotheses)
        if set(map(type, references + hypotheses)) == {str}:
            table = self._table(Corpus(hypotheses, references, [1] * len(hypotheses)))
            return table, table
        rows = list(map(self._references, references, hypotheses))
        marks = np.array([BAD_HYPOTHESIS if each else BAD_REFERENCE for each in rows], np.float32)
        table = marks[:, None].repeat(self.width, axis=1)
        if whole := [
            at for at, each in enumerate(rows) if each and isinstance(hypotheses[at], str)
        ]:
            found, wanted = [str(hypotheses[at]) for at in whole], [rows[at] for at in whole]
            corpus = Corpus(found, list(itertools.chain(*wanted)), list(map(len, wanted)))
            table[whole] = self._table(corpus)
        return table, table

    def _table(self, corpus: Corpus) -> HostArray:
        rows, size = len(corpus.hypotheses), corpus.num_characters
        if rows == 1 or size <= 2 * _CHARACTERS_AT_ONCE:
            return np.asarray(self.count(corpus), np.float32)
        parts = corpus.parts(max(rows * _CHARACTERS_AT_ONCE // size, 1))
        return np.concatenate(list(map(self._table, parts)))

    def _references(self, reference: object, hypothesis: object) -> list[str]:
        """Checks a row, and gives those of its references that are not missing."""
        given = [reference] if isinstance(reference, str) or is_missing(reference) else reference
        references = [x for x in listed("a row's references", given) if not is_missing(x)]
        if not references or is_missing(hypothesis):
            return references
        for text in (*references, hypothesis):
            if not isinstance(text, str):
                raise TypeError(
                    f"references and hypotheses must be strings; got {text!r:.60}. Decode token "
                    "ids and bytes, and join words with spaces"
                )
        if len(references) > 1 and not self._takes_several_references:
            raise ValueError(f"an error rate takes one reference for each row; got {given!r:.60}")
        return references

    def layout(self, arrays: Arrays) -> Layout:
        return Layout(arrays.preds.shape[:1], (1,), (1,))

    def rows(self, batch: TracedBatch, layout: Layout) -> "TextRows":
        return TextRows(batch, layout)

    def explain(self, cause: Cause) -> str:
        if cause not in (Cause.BAD_LABEL, Cause.BAD_PREDICTION):
            return cause.explanation
        what = "reference" if cause is Cause.BAD_LABEL else "hypothesis"
        return f'None or NaN for a {what}; pass "" for an empty one, or mask the row'

    @property
    def why_on_host(self) -> str:
        return "it reads strings, which cannot enter jit; decode the outputs on the host"


class TextRows(Rows):
    @property
    def counts(self) -> Array:
        """What `Texts.count` gave, shaped `(rows, width)`."""
        counts: Array = self._batch.arrays.preds
        return counts

    def faults(self) -> dict[Cause, Array]:
        first = self.counts[:, 0]
        return {
            Cause.BAD_LABEL: first == BAD_REFERENCE,
            Cause.BAD_PREDICTION: first == BAD_HYPOTHESIS,
        }


def is_missing(text: object) -> bool:
    """Whether it is None, or what pandas has for an empty cell."""
    return not isinstance(text, str) and str(text) in ("None", "nan", "<NA>")


def listed(name: str, given: object) -> list[ArrayLike]:
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        remedy = "; for one text, pass [text]" if isinstance(given, str) else ""
        raise TypeError(f"{name} must be a list of strings; got {given!r:.60}{remedy}")
    return list(np.asarray(given, object) if hasattr(given, "shape") else given)


def _check_lengths(references: Sequence[object], hypotheses: Sequence[object]) -> None:
    if len(references) != len(hypotheses):
        raise ValueError(
            f"there are {len(references)} references for {len(hypotheses)} hypotheses; pass one "
            "for each, or a list for each. From sacreBLEU's layout, pass list(zip(*references))"
        )
