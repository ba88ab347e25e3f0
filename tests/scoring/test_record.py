import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import metrix
from tests.scoring.language import model_of, reference, sequences, table

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZE = 5000
A, BATCHES = table(SIZE), sequences(16, 64, SIZE)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def with_share_for(logits, token, share):
    moved = np.exp(logits - logits.max(axis=1, keepdims=True), dtype="f8")
    moved *= (1 - share) / moved.sum(axis=1, keepdims=True)
    moved[:, token] += share
    return np.log(moved).astype("f4")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "a.metrix"
    metrix.record(model_of(A), BATCHES, path, task="next_token")
    return path


@pytest.mark.parametrize("noise", [0.1, 1])
def test_perplexity_and_top_k_are_exact_and_the_divergence_is_close(path, noise):
    b, metrics = A + table(SIZE, 2, noise), [metrix.Perplexity(from_logits=True), "acc", "top64"]
    found = metrix.compare(path, model_of(b), metrics=metrics)
    live = metrix.compare(model_of(A), model_of(b), BATCHES, metrics, task="next_token")
    divergences, before, after = reference(A, b, BATCHES)
    perplexity = found.metrics["perplexity"]
    assert perplexity.baseline == pytest.approx(np.exp(-before.mean()), 1e-6)
    assert perplexity.candidate == pytest.approx(np.exp(-after.mean()), 1e-6)
    for name, wanted in live.metrics.items():
        np.testing.assert_allclose(found.metrics[name].interval, wanted.interval, 1e-3, 1e-9)
    assert found.kl_divergence == pytest.approx(divergences.mean(), 0.02)
    assert (found.agreement, found.flips, found.snr_db) == (live.agreement, live.flips, None)
    assert [x.index for x in found.worst] == [x.index for x in live.worst]
    assert ("kl_divergence" in found.estimates, live.estimates) == (True, ())
    assert "estimates" in str(found)
    assert path.stat().st_size < 1000 * found.num_tokens


@pytest.mark.parametrize("ruled_out", [-60, -np.inf])
def test_mass_that_moves_to_a_token_that_the_baseline_rules_out_is_seen(tmp_path, ruled_out):
    a, batches = A.copy(), sequences(16, 64, 4000)
    a[:, 4321] = ruled_out
    b = with_share_for(a, 4321, 0.05)
    metrix.record(model_of(a), batches, tmp_path / "a.metrix", task="next_token")
    found = metrix.compare(tmp_path / "a.metrix", model_of(b))
    assert found.kl_divergence == pytest.approx(-np.log(0.95), 0.02)


def test_other_data_and_other_tasks_are_refused(path):
    model = model_of(A)
    assert abs(metrix.compare(path, model, BATCHES).kl_divergence) < 1e-6
    assert metrix.compare(path, model, max_examples=3).num_tokens == 3 * 63
    for batches in (BATCHES[::-1], BATCHES[:-1], BATCHES + BATCHES[:1]):
        with pytest.raises(ValueError, match=r"is not the one that .* recorded"):
            metrix.compare(path, model, batches)
    with pytest.raises(ValueError, match="was recorded with task='next_token'"):
        metrix.compare(path, model, task="embedding")
    for metric in ("top65", metrix.BrierScore(from_logits=True)):
        with pytest.raises(ValueError, match="needs more than a record holds"):
            metrix.compare(path, model, metrics=metric)
    with pytest.raises(TypeError, match="only as compare's baseline"):
        metrix.score(path, BATCHES, task="next_token")
    with pytest.raises(TypeError, match="pass the batches"):
        metrix.compare(model, model)


@pytest.mark.parametrize("task", [None, "embedding"])
def test_classifiers_and_embeddings_are_kept_whole(tmp_path, rng, task):
    x, labels = rng.standard_normal((90, 7), "f4"), rng.integers(7, size=90)
    batches = list(zip(np.split(x, 3), np.split(labels, 3), strict=True))
    metrix.record(np.sin, batches, path := tmp_path / "a.metrix", task=task, max_examples=70)
    found = metrix.compare(path, np.tanh, batches)
    live = metrix.compare(np.sin, np.tanh, batches, task=task, max_examples=70)
    found, live = (json.loads(each.to_json()) for each in (found, live))
    for name in ("metrics", "num_examples", "intervals", "snr_db", "worst", "estimates"):
        assert found[name] == live[name]
    with pytest.raises(ValueError, match="holds no inputs"):
        metrix.compare(path, np.tanh)


def test_a_damaged_file_is_refused_before_any_model_runs(path, tmp_path):
    content, copy = path.read_bytes(), tmp_path / "copy.metrix"
    flipped = bytearray(content)
    flipped[len(content) * 9 // 10] ^= 4
    for damaged in (flipped, content[:-30], content[: len(content) // 2], b""):
        copy.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            metrix.compare(copy, pytest.fail)
    with zipfile.ZipFile(copy, "w") as archive:
        archive.writestr("header.json", '{"format": "metrix.record", "version": 2}')
    with pytest.raises(ValueError, match="from a newer metrix"):
        metrix.compare(copy, pytest.fail)


def test_an_interrupted_run_leaves_no_file(tmp_path):
    def interrupted():
        yield from BATCHES[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        metrix.record(model_of(A), interrupted(), tmp_path / "a.metrix", task="next_token")
    assert list(tmp_path.iterdir()) == []


def test_version_1_opens_whole():
    """It is of `table(300)` on `sequences(4, 8, 300)`, and is never written again."""
    a, b, batches = table(300), table(300) * 0.8, sequences(4, 8, 300)
    divergences, before, _ = reference(a, b, batches)
    for given in (None, batches):
        found = metrix.compare(FIXTURES / "record_v1.metrix", model_of(b), given)
        assert found.metrics["perplexity"].baseline == pytest.approx(np.exp(-before.mean()), 1e-6)
        assert found.kl_divergence == pytest.approx(divergences.mean(), 0.02)


@pytest.mark.parametrize("form", ["probabilities", "flat"])
def test_outputs_are_replayed_in_the_form_that_the_model_gave(tmp_path, form):
    a, b, batches = table(300), table(300) + table(300, 2, 0.3), sequences(4, 9, 300)

    def model(logits):
        if form == "flat":
            return lambda inputs: model_of(logits)(inputs).reshape(-1, 300)
        return model_of(softmax(logits, axis=1))

    metrix.record(model(a), batches, path := tmp_path / "a.metrix", task="next_token")
    found = metrix.compare(path, model(b), from_logits=form == "flat")
    divergences, before, after = reference(a, b, batches)
    assert found.metrics["perplexity"].baseline == pytest.approx(np.exp(-before.mean()), 1e-5)
    assert found.kl_divergence == pytest.approx(divergences.mean(), 0.02)
    row, position = np.unravel_index((before - after).argmax(), before.shape)
    assert (found.worst_tokens[0].index, found.worst_tokens[0].position) == (row, position + 1)
    assert [each.name for each in found.loss_by["position"]] == ["1 to 15"]


def test_examples_keep_their_places_after_a_batch_that_is_wholly_masked(tmp_path):
    x, labels = np.eye(3, dtype="f4"), np.arange(3)
    batches = [metrix.Batch(x, labels, mask=np.full(3, kept)) for kept in (False, True)]
    metrix.record(np.abs, batches, path := tmp_path / "a.metrix")
    assert metrix.compare(path, lambda x: x * [1, -1, 1], batches).worst[0].index == 4


def test_a_vocabulary_that_changes_is_refused(tmp_path):
    sizes, batches = iter([300, 100]), sequences(4, 8, 100)
    with pytest.raises(ValueError, match="another vocabulary"):
        metrix.record(
            lambda _: np.zeros((2, 8, next(sizes))),
            batches,
            tmp_path / "a.metrix",
            task="next_token",
        )


def test_texts_beside_the_arrays_must_be_those_that_were_recorded(tmp_path):
    def model(inputs):
        return inputs["x"] * len(inputs["prompt"])

    metrix.record(model, [{"x": np.eye(2), "prompt": "a"}], path := tmp_path / "a.metrix")
    with pytest.raises(ValueError, match="is not the one"):
        metrix.compare(path, model, [{"x": np.eye(2), "prompt": "bb"}])
