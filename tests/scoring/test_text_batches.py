import json
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import metrix
from metrix._data import texts
from tests.scoring.language import model_of, table

TEXT = "It's 1,024 o'clock.\n\n  Naïve words,  and more words\nfollow here. " * 30


def trained(splitter, vocabulary=90):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=["<s>"], show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def windows(batches):
    return [
        (int(cluster), ids[mask != 0].tolist())
        for batch in batches
        for cluster, ids, mask in zip(batch.cluster, *batch.inputs.values(), strict=True)
    ]


def letters(text):
    return list(text.encode())


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace()])
def test_a_file_read_in_pieces_has_the_tokens_of_the_whole(splitter, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_PIECE", 23)
    (path := tmp_path / "a.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    tokenizer = trained(splitter)
    found = windows(metrix.text_batches(path, tokenizer, 32))
    assert [x for _, ids in found for x in ids[1:]] == tokenizer.encode(TEXT).ids[1:]
    assert {(ids[0], len(ids)) for _, ids in found[:-1]} == {(0, 32)}
    assert [cluster for cluster, _ in found[:5]] == [0, 0, 0, 1, 1]


def test_each_document_is_a_cluster_in_every_form(tmp_path):
    documents = ["abcdefghij", "", "k", "lm"]
    for number, text in enumerate(documents):
        (tmp_path / f"{number}.txt").write_text(text)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    (lines := tmp_path / ".a.JSONL").write_text(
        "\n\n".join(json.dumps({"t": x}) for x in documents)
    )
    wanted = [(0, letters("abcd")), (0, letters("efgh")), (0, letters("ij")), (3, letters("lm"))]
    for given in (iter(documents), tmp_path, lines):
        batches = metrix.text_batches(given, letters, 4, key="t")
        assert windows(batches) == windows(batches) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a", "no text has two tokens"),
        ("a.txt", "words".encode("utf-16"), "not text in UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), "not text in UTF-8"),
        ("a.jsonl", b'{"text": "ab"}\n{"body": "c"}', "line 2: has no text .* among 'body'"),
        ("a.jsonl", b'{"text": ', "line 1: not JSON"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(metrix.text_batches(tmp_path / name, letters))


def test_short_texts_that_share_a_batch_score_as_they_would_alone():
    documents, logits = ["one", "three words here", "x" * 40, "no"], table(128)
    score = metrix.score(model_of(logits), metrix.text_batches(documents, letters))
    alone = [{"input_ids": np.array([letters(text)])} for text in documents]
    wanted = metrix.score(model_of(logits), alone, task="next_token")
    assert score.metrics == pytest.approx(wanted.metrics)


def test_memory_does_not_grow_with_the_text(tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT * 2000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in metrix.text_batches(path, lambda text: range(len(text) // 50)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count > 100
    assert peak < path.stat().st_size / 3
