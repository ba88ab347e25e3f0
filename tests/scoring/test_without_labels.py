"""Verdicts on agreement, KL divergence and the cosine, and the tasks of text models."""

import copy
import gc
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial, special, stats

import metrix
from metrix import Batch
from metrix._scoring.summaries import Quantiles
from tests.scoring.test_compare import A, B, compare

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 6, (40, 9))
IS_TEXT = np.arange(9) < RNG.integers(2, 10, (40, 1))
IS_TEXT[::2] = IS_TEXT[::2, ::-1]  # Half of the texts are padded on the left.


def divergences(a, b):
    return stats.entropy(*(special.softmax(np.float64(x), axis=-1) for x in (a, b)), axis=-1)


def cosines(a, b):
    return [1 - spatial.distance.cosine(*np.float64(pair)) for pair in zip(a, b, strict=True)]


def bigram(table):
    return lambda x: table[np.asarray(x["input_ids"] if isinstance(x, dict) else x)]


def test_the_intervals_are_wilsons_and_students_whatever_the_batches():
    report, again = (compare(A, B, None, size=size) for size in (600, 37))
    same = int(np.sum(A.argmax(1) == B.argmax(1)))
    wilson = stats.binomtest(same, 600).proportion_ci(method="wilson")
    assert report.intervals["agreement"] == pytest.approx(wilson)
    for name, values in {"kl_divergence": divergences(A, B), "cosine": cosines(A, B)}.items():
        assert getattr(report, name) == pytest.approx(np.mean(values))
        student = stats.ttest_1samp(values, 0).confidence_interval()
        assert 1 < np.ptp(report.intervals[name]) / np.ptp(student) < 1.5
        assert again.intervals[name] == pytest.approx(report.intervals[name])


@pytest.mark.parametrize(("name", "ideal"), [("agreement", 1), ("kl_divergence", 0), ("cosine", 1)])
def test_a_verdict_turns_at_the_ends_of_the_interval(name, ideal):
    report = compare(A, B, None)
    least, most = sorted(abs(end - ideal) for end in report.intervals[name])
    budgets = least * 0.99, (least + most) / 2, most * 1.01
    assert [report.verdict(each, name) for each in budgets] == ["fail", "inconclusive", "pass"]
    assert ideal in compare(A, A, None).intervals[name]


def test_no_agreement_at_all_has_wilsons_interval_too():
    wilson = stats.binomtest(0, 600).proportion_ci(method="wilson")
    assert compare(A, -A, None).intervals["agreement"] == pytest.approx(wilson)


def test_a_figure_that_was_not_measured_gets_no_verdict():
    with pytest.raises(ValueError, match="pass as metric= one of 'agreement', 'kl_divergence'"):
        compare(A, B, None).verdict()
    with pytest.raises(ValueError, match=r"choose from 'cosine'$"):
        compare(A, B, None, task="embedding").verdict(0.1, "agreement")


@given(st.lists(st.floats(1e-12, 1e4) | st.just(0.0), min_size=1), st.sampled_from([0.5, 0.99]))
def test_quantiles_are_numpys_to_within_a_bin(values, share):
    quantiles = Quantiles()
    for part in np.array_split(np.array(values), 2):
        quantiles.add(part)
    expected = np.quantile(values, share, method="inverted_cdf")
    assert quantiles.at(share) == pytest.approx(expected, rel=0.006, abs=0)


@pytest.mark.parametrize("labels", [np.roll(IDS, -1, axis=1), np.int32(IS_TEXT)])
def test_labels_that_are_shifted_or_are_a_mask_are_refused(labels):
    with pytest.raises(ValueError, match="shifts the labels itself"):
        metrix.score(bigram(A), [(IDS, labels)], task="next_token")


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS, "attention_mask": IS_TEXT},
        Batch(IDS, mask=IS_TEXT),
        Batch({"input_ids": IDS, "attention_mask": IS_TEXT}, IDS, mask=np.ones(40)),
    ],
)
def test_a_language_model_is_scored_on_each_next_token(batch):
    report = metrix.compare(bigram(A), bigram(B), [batch], task="next_token")
    texts = [ids[kept] for ids, kept in zip(IDS, IS_TEXT, strict=True)]
    seen, following = (np.concatenate([x[part] for x in texts]) for part in np.s_[:-1, 1:])
    perplexities = [np.exp(-special.log_softmax(x, 1)[seen, following].mean()) for x in (A, B)]
    found, each_token = report.metrics["perplexity"], divergences(A[seen], B[seen])
    assert [found.baseline, found.candidate] == pytest.approx(perplexities, rel=1e-5)
    assert found.interval[0] < found.delta < found.interval[1]
    assert (report.num_examples, report.num_tokens, report.cosine) == (40, len(seen), None)
    assert report.agreement == np.mean(A[seen].argmax(1) == B[seen].argmax(1))
    assert report.kl_divergence == pytest.approx(each_token.mean())
    quantiles = np.quantile(each_token, [0.5, 0.99], method="inverted_cdf")
    assert [report.kl_median, report.kl_p99] == pytest.approx(quantiles, rel=0.006)


def test_a_language_model_passes_against_itself():
    assert metrix.compare(bigram(A), bigram(A), [IDS], task="next_token").verdict(0) == "pass"
    with pytest.raises(ValueError, match='give task="next_token"'):
        metrix.score(bigram(A), [IDS], "perplexity")


def test_a_hugging_face_model_has_the_perplexity_of_its_own_loss():
    torch.manual_seed(0)
    sizes = {"vocab_size": 6, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    ids, is_text = IDS[1::2], IS_TEXT[1::2]
    labels = np.where(is_text & (np.arange(9) > 2), ids, -100)  # The first tokens are a prompt.
    batch = transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": is_text.astype(int), "labels": labels}
    )
    report = metrix.compare(model, copy.deepcopy(model).bfloat16(), [batch], task="next_token")
    loss = model(**{name: torch.tensor(x) for name, x in batch.items()}).loss.item()
    assert report.metrics["perplexity"].baseline == pytest.approx(np.exp(loss), rel=1e-5)
    assert report.weight_bytes == (4 * model.num_parameters(), 2 * model.num_parameters())
    assert 0 < report.kl_divergence < 0.05


def test_memory_does_not_grow_with_the_text():
    ids, held = np.tile(IDS, (2, 100)), []

    def batches():
        for index in range(9):
            if index in (3, 8):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
            yield ids

    tracemalloc.start()
    try:
        metrix.compare(bigram(A[:, :2]), bigram(B[:, :2]), batches(), from_logits=True)
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < ids.size  # That is a fifth of a byte for each token.


def test_embeddings_are_averaged_over_the_text_and_not_its_padding():
    ids = np.where(IS_TEXT, IDS, 6)
    a, b = A[:7].copy(), B[:7].copy()
    a[6], b[6] = np.nan, np.inf
    batch = {"input_ids": ids, "attention_mask": IS_TEXT}
    report = metrix.compare(bigram(a), bigram(b), [batch], task="embedding", max_examples=30)
    pooled = ([x[row[row < 6]].mean(axis=0) for row in ids[:30]] for x in (a, b))
    assert report.cosine == pytest.approx(np.mean(cosines(*pooled)))
    assert (report.agreement, report.notes, report.verdict().metric) == (None, (), "cosine")


def test_a_zero_vector_is_only_like_another():
    assert compare(np.zeros((2, 3)), np.diag([0.0, 1, 1])[:2], None, task="embedding").cosine == 0.5


@pytest.mark.parametrize(
    ("batch", "task", "message"),
    [
        (A, "next_token", r"needs token ids .* got float32 of shape \(600, 6\)"),
        ({"tokens": IDS}, "next_token", "needs token ids .* got a dict"),
        (Batch(IDS, mask=IS_TEXT[:, 1:]), "next_token", r"but a mask of shape \(40, 8\)"),
        (IDS, "language", "task must be one of"),
        (transformers.BatchEncoding({"input_ids": [[1, 2]]}), None, "return_tensors"),
    ],
)
def test_bad_text(batch, task, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrix.score(bigram(A), [batch], task=task)


def test_embeddings_are_judged_by_their_cosine_though_the_batches_have_labels():
    batches = [(np.eye(8), np.arange(8))] * 20
    report = metrix.compare(np.abs, lambda x: x + 1, batches, task="embedding")
    verdict = report.verdict(0.01)
    assert (report.metrics, verdict.metric, verdict) == ({}, "cosine", "fail")
    with pytest.raises(ValueError, match='or give task="embedding"'):
        metrix.compare(np.abs, np.abs, batches).verdict(0.01, "cosine")
