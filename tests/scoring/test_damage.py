import hashlib
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import metrix
from tests.models.onnx_graphs import linear_net
from tests.scoring.language import WORDS, model_of, reference, sequences, table

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(("size", "noise"), [(100, 0.5), (4200, 0.5), (4200, 1e-4), (4200, 30)])
def test_a_language_models_figures_match_float64(size, noise):
    a, batches = table(size) - 100, sequences(6, 70, size)
    b = a + table(size, 2, noise) + 3
    report = metrix.compare(model_of(a), model_of(b), batches, task="next_token")
    divergences, before, after = reference(a, b, batches)
    losses, close = before - after, {"rel": 1e-4, "abs": 2e-6}
    assert report.kl_divergence == pytest.approx(
        divergences.mean(), rel=1e-3 if noise < 0.1 else 1e-6
    )
    assert report.kl_max == pytest.approx(divergences.max(), rel=1e-2 if noise < 0.1 else 1e-5)
    assert report.probability_change == pytest.approx(
        np.mean(np.exp(after) - np.exp(before)), **close
    )
    seen = np.concatenate([batch["input_ids"] for batch in batches])[:, :-1] % WORDS
    x, error = a[seen].astype("f8"), a[seen].astype("f8") - b[seen]
    assert report.snr_db == pytest.approx(10 * np.log10((x**2).sum() / (error**2).sum()), 1e-5)
    centred = 10 * np.log10(x.var(axis=2).sum() / error.var(axis=2).sum())
    assert report.logit_snr_db == pytest.approx(centred, abs=1e-3)

    token, (row, place) = report.worst_tokens[0], np.unravel_index(losses.argmax(), losses.shape)
    assert (token.index, token.position) == (row, place + 1)
    assert token.probabilities == pytest.approx(
        np.exp([before[row, place], after[row, place]]), **close
    )
    assert token.text == str([int(batches[row // 2]["input_ids"][row % 2, place + 1])])
    assert report.worst[0].index == losses.sum(axis=1).argmax()
    wanted = {"1 to 15": losses[:, :15], "16 to 63": losses[:, 15:63], "64 to 255": losses[:, 63:]}
    for found, (name, own) in zip(report.loss_by["position"], wanted.items(), strict=True):
        assert (found.name, found.count) == (name, own.size)
        assert found.loss == pytest.approx(own.mean(), **close)
        assert found.interval[0] < found.loss < found.interval[1]


def test_a_classifiers_worst_examples_classes_and_groups(rng):
    a, labels = rng.standard_normal((200, 4)), rng.integers(4, size=200)
    b, groups = a - [0, 0, 1, 0] * rng.random((200, 1)), rng.choice(["en", "de"], 200)
    mask = np.arange(200) // 50 != 1  # A batch that is left out whole still counts in an index.
    batches = [
        metrix.Batch(rows, labels[rows], mask=mask[rows], group=groups[rows])
        for rows in np.split(np.arange(200), 4)
    ]
    report = metrix.compare(a.__getitem__, b.__getitem__, batches)
    losses = (log_softmax(a, 1) - log_softmax(b, 1))[np.arange(200), labels] * mask
    assert [each.index for each in report.worst] == np.argsort(-losses)[:20].tolist()
    assert report.flips == np.mean(((a.argmax(1) == labels) != (b.argmax(1) == labels))[mask])
    assert report.loss_by["class"][0].name == "2"
    for kind, keys in (("class", labels.astype(str)), ("group", groups)):
        found = {each.name: each.loss for each in report.loss_by[kind]}
        assert found == pytest.approx({k: losses[mask & (keys == k)].mean() for k in set(keys)})
    assert json.loads(report.to_json())["worst"][0]["index"] == losses.argmax()


def test_users_text_stays_text_and_files_are_named_by_their_hash(tmp_path):
    hostile = "<img src=x> | *a* [b](c) @you #1 https://x.y `z`\n# next"

    class Letters:
        def encode(self, text, add_special_tokens):
            return list(text.encode())

        def decode(self, ids):
            return bytes(ids).decode()

    a, batches = table(128), metrix.text_batches([hostile, hostile[::-1]], Letters())
    board = metrix.compare(model_of(a), {hostile: model_of(a * 2)}, batches)
    assert hostile in [each.name for each in board[hostile].worst]
    for result in (board, board[hostile]):
        assert "<img" not in result.to_html(max_drop=0.1)
        text = result.to_markdown(max_drop=0.1)
        assert r"\<img src=x\> \| \*a\* \[b\](c) @&NoBreak;you" in text
        assert [x for x in (" <img", "@you", "https://", "\n# next") if x in text] == []

    linear_net(path := tmp_path / "net.onnx", np.eye(2))
    report = metrix.compare(path, np.abs, [np.eye(2, dtype="f4")])
    for text in (report.to_html(), report.to_markdown(), report.to_json()):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in text
        assert f"metrix {metrix.__version__}" in text
