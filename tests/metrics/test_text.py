import string
import sys

import jiwer
import numpy as np
import pandas as pd
import pytest
import sacrebleu
from hypothesis import example, given
from hypothesis import strategies as st
from rouge_score import rouge_scorer

import metrix
from metrix._metrics.text.tokens import Tokens, representatives
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

WORDS = "the The owl owls hunts hunting mice, mice. (at) night 3.5 it's - !".split()  # noqa: SIM905


def sentences(rng, count, joints=(" ",)):
    def one():
        return "".join(word + rng.choice(joints) for word in rng.choice(WORDS, rng.integers(25)))

    return [one() for _ in range(count)]


def in_batches(metric, references, hypotheses):
    for start in range(0, len(references), 7):
        metric.update(references[start : start + 7], hypotheses[start : start + 7])
    return metric.get()[1]


SPACES = [x for x in map(chr, range(sys.maxunicode + 1)) if x.isspace()]
PIECES = st.one_of(
    st.sampled_from([*"..,,--19a \n"]),
    st.sampled_from([*string.punctuation, *SPACES, *"\0\x7f\ud800é٣à\u200b"]),
    st.sampled_from(["<skipped>", "-\n", "&quot;", "&amp;", "&lt;", "&gt;", "lt;", "abcdefgh"]),
    st.characters(),
)
NASTY_TEXTS = st.lists(st.lists(PIECES, max_size=20).map("".join), min_size=1, max_size=8)


@pytest.mark.parametrize("as_13a", [False, True])
@given(texts=NASTY_TEXTS)
@example(texts=["a..5 1..5 a...5 1...5 .5 5. 1,5", "-1-2--3", "a".join(SPACES), "", "a a\0 \0a"])
@example(texts=[f"{'a' * 8}{x * 8}{y * n}" for x in "ab" for y in "ab" for n in (0, 1, 8, 9)])
def test_a_whole_batch_is_split_into_the_same_tokens(texts, as_13a):
    tokenize = sacrebleu.BLEU().tokenizer if as_13a else str
    texts = texts + [tokenize(text) for text in texts]  # Then the same tokens also stand alone.
    words = [tokenize(text).split() for text in texts]
    tokens = Tokens.of_words(texts, as_13a=as_13a)
    assert tokens.lengths.tolist() == list(map(len, words))
    flat = [word for each in words for word in each]
    pairs = set(zip(tokens.ids.tolist(), flat, strict=True))
    assert len(pairs) == len(set(flat)) == len(set(tokens.ids.tolist()))
    assert list(map(len, tokens.as_strings())) == list(map(len, words))


def test_equal_keys_and_no_others_share_a_representative(rng):
    keys = rng.choice(rng.integers(2**63, size=20_000), 50_000)
    places = representatives(keys)
    assert np.array_equal(keys[places], keys)
    assert len(np.unique(places)) == len(np.unique(keys))


def test_a_batch_that_is_counted_in_parts(rng, monkeypatch):
    monkeypatch.setattr("metrix.inputs._texts._CHARACTERS_AT_ONCE", 2**15)
    *references, hypotheses = (sentences(rng, 50) * 20 for _ in range(3))
    hypotheses = rng.permutation(hypotheses).tolist()
    assert_close(
        metrix.evaluate("wer", references[0], hypotheses), jiwer.wer(references[0], hypotheses)
    )
    references[1][::3] = [None] * 334
    assert_close(
        metrix.evaluate("bleu", list(zip(*references, strict=True)), hypotheses),
        sacrebleu.corpus_bleu(hypotheses, references).score / 100,
    )


def test_error_rates_match_jiwer(rng):
    references, hypotheses = sentences(rng, 50), sentences(rng, 50)
    assert_close(
        in_batches(metrix.WER(), references, hypotheses), jiwer.wer(references, hypotheses)
    )
    assert_close(
        in_batches(metrix.CER(), references, hypotheses), jiwer.cer(references, hypotheses)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (metrix.BLEU(), sacrebleu.BLEU()),
        (
            metrix.BLEU(tokenizer="intl", lowercase=True, smoothing="add-k", max_order=3),
            sacrebleu.BLEU(True, tokenize="intl", smooth_method="add-k", max_ngram_order=3),
        ),
        (metrix.BLEU(max_order=9), sacrebleu.BLEU(max_ngram_order=9)),
        (metrix.ChrF(), sacrebleu.CHRF()),
        (metrix.ChrF(word_order=2, beta=1), sacrebleu.CHRF(word_order=2, beta=1)),
    ],
)
def test_translation_scores_match_sacrebleu(rng, ours, theirs):
    *references, hypotheses = (sentences(rng, 40) for _ in range(3))
    references[1][::3] = [None] * 14
    found = in_batches(ours, list(zip(*references, strict=True)), hypotheses)
    assert_close(found, theirs.corpus_score(hypotheses, references).score / 100)


@pytest.mark.parametrize(("measure", "stem"), [("f1", False), ("recall", True)])
def test_rouge_matches_rouge_score(rng, measure, stem):
    *references, hypotheses = (sentences(rng, 40, (" ", " ", " ", "\n")) for _ in range(3))
    references, variants = list(zip(*references, strict=True)), ["rouge2", "rougeL", "rougeLsum"]
    each = list(map(rouge_scorer.RougeScorer(variants, stem).score_multi, references, hypotheses))
    field = {"f1": "fmeasure"}.get(measure, measure)
    wanted = [np.mean([getattr(row[name], field) for row in each]) for name in variants]
    metric = metrix.ROUGE(variants=variants, measure=measure, stem=stem)
    assert_close(in_batches(metric, references, hypotheses), wanted)


@pytest.mark.parametrize(
    ("metric", "references", "hypotheses", "wanted"),
    [
        (metrix.WER(), ["open the gate", ""], ["open the gate", "uh huh"], 2 / 3),
        (metrix.WER(), ["stop", "a b c d e f"], ["shop", "a b c d e f"], 1 / 7),
        (metrix.CER(), ["3号線"], ["4号線"], 1 / 3),
        (metrix.CER(normalize="basic"), ["«Straße»,  ＯＫ"], ["strasse ok"], 0),  # noqa: RUF001
        (
            metrix.BLEU(tokenizer="none", smoothing="none"),
            [["owls hunt", "owls hunt mice after dark there"]],
            ["owls hunt mice after dark"],
            0.818731,
        ),
        ("rouge_1", ["η γάτα πίνει κρύο νερό"], ["η γάτα πίνει γάλα"], 2 / 3),
        ("rouge_1", ["猫が好き。"], ["犬が好き!"], 3 / 4),
        ("rouge_1", ["किताब पढ़ो"], ["किताब लिखो"], 1 / 2),
        (metrix.ExactMatch(normalize=str.upper), ["a", "b"], ["A", "b "], 1 / 2),
    ],
)
def test_cases_that_other_libraries_got_wrong(metric, references, hypotheses, wanted):
    assert metrix.evaluate(metric, references, hypotheses) == pytest.approx(wanted, abs=1e-6)


def test_bad_input_is_refused_and_nothing_is_lost():
    metric = metrix.WER()
    metric.update(["a b"], ["a c"])
    for references, hypotheses, error, message in [
        ("a b", "a c", TypeError, r"pass \[text\]"),
        (["a", "b"], ["a"], ValueError, "2 references for 1 hypotheses"),
        (["a"], [[101, 7]], TypeError, "Decode token ids"),
        ([["a", "b"]], ["a"], ValueError, "one reference for each row"),
    ]:
        with pytest.raises(error, match=message):
            metric.update(references, hypotheses)
    metric.update(pd.Series([None, "x"], dtype="string"), pd.Series(["a", None]), mask=[0, 1])
    with pytest.raises(metrix.InvalidInputError, match="1 row had None or NaN for a hypothesis"):
        metric.get()
    metric.on_invalid = "skip"
    assert (metric.get()[1], metric.invalid_counts()) == (0.5, {"bad_prediction": 1})
    with pytest.raises(TypeError, match="reads strings"):
        metric.init()
    with pytest.raises(TypeError, match="unexpected keyword argument 'ignore_label"):
        metrix.WER(ignore_label=0)


def test_groups_intervals_and_collections(rng):
    references, hypotheses, group = sentences(rng, 30), sentences(rng, 30), np.arange(30) % 2
    metrics = metrix.Collection(wer=metrix.Bootstrap(metrix.PerGroup("wer", 2), 20), loss="mean")
    metrics.update(references, hypotheses, group=group, loss=0.5)
    found = metrics.result()
    assert_close(found["wer_by_group/1"], jiwer.wer(references[1::2], hypotheses[1::2]))
    low, high = metrics["wer"].interval()
    assert low[-1] < found["wer_all_groups"] < high[-1]


def test_update_dict_takes_several_references_and_sees_a_missing_text():
    metric = metrix.ExactMatch(on_invalid="skip")
    metric.update_dict({"answers": [["a", "b"], ["c"], ["d"]]}, {"text": ["b", np.nan, "x"]})
    assert (metric.get()[1], metric.invalid_counts()) == (0.5, {"bad_prediction": 1})
