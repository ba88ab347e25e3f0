"""Padded texts score as they do one at a time, whichever side the padding is on."""

import copy

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from scipy import special

import metrix
from metrix import Batch, quant

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 7, length) for length in (5, 2, 3, 4)]
TOKENS, PLACES, HEAD, NOISE = (RNG.normal(size=(7, 7)).astype(np.float32) for _ in range(4))
TOKENS[0] = 100  # The padding's id stands out wherever it is counted.
SIDES = pytest.mark.parametrize("side", ["left", "right"])


def padded(side, rows=TEXTS):
    widths = [(5 - len(row), 0)[:: 1 if side == "left" else -1] for row in rows]
    return np.stack(list(map(np.pad, rows, widths)))


def tokenized(side, name="attention_mask"):
    return {"input_ids": padded(side), name: np.int64(padded(side) > 0)}


def tagger(head=HEAD):
    """Like GPT-2 and BERT, it counts positions from the start of a row."""

    def model(batch):
        ids = batch["input_ids"] if isinstance(batch, dict) else batch
        return ((ids[..., None] == np.arange(7)) @ TOKENS + PLACES[: ids.shape[1]]) @ head

    return model


def alone(model):
    return [np.float64(model(text[None])[0]) for text in TEXTS]


def test_gpt2_has_the_perplexity_of_the_unpadded_texts():
    torch.manual_seed(0)
    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    losses = [model(x := torch.tensor(it[None]), labels=x).loss.item() for it in TEXTS]
    expected = np.exp(np.average(losses, weights=[len(text) - 1 for text in TEXTS]))
    tensors = {name: torch.tensor(x) for name, x in tokenized("left").items()}
    given = copy.deepcopy(tensors)
    for batch in (tensors, tokenized("right"), Batch(padded("left"), mask=padded("left"))):
        found = metrix.score(model, [batch], task="next_token").metrics["perplexity"]
        assert found == pytest.approx(expected, rel=1e-4)
    assert all(torch.equal(given[name], tensors[name]) for name in given)


@SIDES
def test_a_token_keeps_its_weight_and_group(side):
    ids = padded(side)
    batch = Batch(tokenized(side), weight=ids, group=ids % 2)
    metric = metrix.PerGroup(metrix.CrossEntropy(from_logits=True), 2, name="loss")
    found = metrix.score(tagger(), [batch], metric, task="next_token").metrics["loss_by_group"]
    logits = np.concatenate([each[:-1] for each in alone(tagger())])
    following = np.concatenate([text[1:] for text in TEXTS])
    losses = -special.log_softmax(logits, 1)[np.arange(len(logits)), following]
    expected = [np.average(losses, weights=following * (following % 2 == n)) for n in (0, 1)]
    assert_allclose(found, expected, rtol=1e-5)


@SIDES
@pytest.mark.parametrize("task", ["embedding", None])
def test_embeddings_are_those_of_the_unpadded_texts(side, task):
    models = tagger(), tagger(HEAD + NOISE)
    a, b = (np.stack([each.mean(axis=0) for each in alone(model)]) for model in models)
    expected = np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    assert metrix.compare(*models, [tokenized(side)], task=task).cosine == pytest.approx(expected)


@pytest.mark.parametrize("task", ["embedding", None])
def test_a_model_that_pools_for_itself_keeps_its_side(task):
    def last_token(batch):
        return TOKENS[batch["input_ids"][:, -1]]

    expected = TOKENS[[text[-1] for text in TEXTS]]
    report = metrix.compare(last_token, lambda _: expected, [tokenized("left")], task=task)
    assert report.snr_db == np.inf


@SIDES
@pytest.mark.parametrize("shape", [(4, 5), (20,)])
def test_without_a_task_outputs_by_token_leave_the_padding_out(side, shape):
    labels = padded(side, [each.argmax(axis=1) + 1 for each in alone(tagger())]) - 1

    def model(batch):
        return tagger()(batch).reshape(*shape, 7)

    batches = [(tokenized(side), labels.reshape(shape))]
    assert metrix.score(model, batches, "acc").metrics == {"accuracy": 1}
    assert metrix.compare(model, model, batches, "acc").metrics["accuracy"].candidate == 1


@SIDES
@pytest.mark.parametrize("pools", [False, True])
def test_calibration_leaves_the_padding_out(side, pools):
    def model(batch):
        x = (batch["input_ids"][..., None] == np.arange(7)) @ TOKENS
        y = (x.reshape(-1, 7) @ HEAD).reshape(x.shape)
        return y.mean(axis=1) if pools else y

    stats, seen = quant.collect_statistics(model, [tokenized(side)]), TOKENS[np.hstack(TEXTS)]
    assert stats.counts("HEAD").total == seen.size
    assert stats.range("HEAD", "minmax") == (seen.min(), seen.max())


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("padding_mask", tagger()),
        ("attention_mask", lambda batch: tagger()(batch)[..., 0]),
        ("attention_mask", lambda batch: tagger()(batch)[:, :-1]),
        ("attention_mask", lambda batch: tagger()(batch)[:, ::2]),
    ],
)
def test_a_mask_that_may_or_may_not_fit_the_outputs_is_an_error(name, model):
    inputs = tokenized("right", name)
    with pytest.raises(ValueError, match=f"{name} may mark padding .* batch's mask="):
        metrix.compare(model, model, [inputs])
    assert metrix.compare(model, model, [Batch(inputs, mask=np.ones(4))]).num_examples == 4


@SIDES
@pytest.mark.parametrize("task", [None, "embedding", "next_token"])
def test_a_mask_in_a_tuple_or_an_inner_dict_is_not_overlooked(side, task):
    ids, mask = tokenized(side).values()
    for inputs, name, model in [
        ((ids, mask), r"inputs\[1\]", lambda x: tagger()(x[0])),
        ({"text": tokenized(side)}, "text.attention_mask", lambda x: tagger()(x["text"])),
    ]:
        with pytest.raises(ValueError, match=f"{name} may mark padding"):
            metrix.score(model, [(inputs, ids)], task=task)
        assert metrix.score(model, [Batch(inputs, ids, mask=mask)], task=task).num_examples == 4


@pytest.mark.parametrize("task", [None, "next_token"])
@pytest.mark.parametrize(
    "form",
    [
        lambda mask: (1 - mask) * -1e9,
        lambda mask: mask[..., None],
        lambda mask: np.tril(mask[:, None, None, :].repeat(5, axis=2)),
        lambda mask: np.where(mask[:, None, None, :], 0, -np.inf),
    ],
)
def test_an_attention_mask_of_another_form_is_not_overlooked(form, task):
    ids, mask = tokenized("right").values()

    def score(inputs, **options):
        return metrix.score(tagger(), [Batch(inputs, ids, **options)], task=task).metrics

    inputs = {"input_ids": ids, "attention_mask": form(mask)}
    with pytest.raises(ValueError, match="this form of attention_mask may mark padding"):
        score(inputs)
    assert score(inputs, mask=mask) == score(tokenized("right"))
    ones = np.ones_like(mask)
    assert score(inputs | {"attention_mask": form(ones)}, mask=ones) == score(ids)


def test_a_tuple_is_scored_if_no_padding_can_reach_the_outputs():
    ids, mask = tokenized("right").values()
    assert metrix.score(lambda x: tagger()(x[0])[:, 0], [Batch((ids, mask))]).num_examples == 4
    assert metrix.score(lambda x: tagger()(x[0]), [Batch((ids, ids % 2))]).num_examples == 4


def test_a_decoders_labels_are_neither_shifted_nor_scored_with_their_padding():
    def model(batch):
        return {"logits": tagger()(batch), "encoder_last_hidden_state": TOKENS[:4]}

    ids = padded("right")
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    with pytest.raises(ValueError, match="is for models without an encoder"):
        metrix.score(model, [inputs], task="next_token")
    with pytest.raises(ValueError, match="labels may mark padding"):
        metrix.compare(model, model, [inputs | {"labels": np.where(ids, ids, -100)}])


def test_an_encoders_mask_is_not_laid_over_the_decoders_tokens():
    labels = np.ones((4, 5), int)
    inputs = tokenized("right") | {"decoder_input_ids": labels}
    result = metrix.score(lambda x: np.eye(2)[x["attention_mask"]], [(inputs, labels)], "acc")
    assert result.metrics == {"accuracy": pytest.approx(14 / 20)}


def test_the_figures_leave_out_what_the_metrics_ignore():
    ids = padded("right")
    batch, metric = (ids, np.where(ids, ids, -100)), metrix.Accuracy(ignore_label=-100)
    report = metrix.compare(lambda x: TOKENS[x], lambda x: TOKENS[x + (x == 0)], [batch], metric)
    assert (report.agreement, report.kl_divergence) == (1, 0)
