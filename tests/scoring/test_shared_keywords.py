"""`score`, `compare` and `collect_statistics` take `task`, `from_logits` and `devices` alike."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import metrix
from metrix import quant

RNG = np.random.default_rng(0)
TABLE, HEAD = (RNG.normal(size=shape).astype(np.float32) for shape in [(7, 5), (5, 7)])
IDS = RNG.integers(7, size=(22, 6))
X, Y = TABLE[IDS[:, 0]], IDS[:, 1]
BATCHES = [(X[:16], Y[:16]), (X[16:], Y[16:])]


def classifier(x):
    return jnp.asarray(x) @ HEAD


def language_model(ids):
    return classifier(jnp.asarray(TABLE)[ids])


def with_softmax(model):
    return lambda x: jax.nn.softmax(model(x))


def compared(model, batches, **options):
    report = metrix.compare(model, model, batches, **options)
    return {name: each.candidate for name, each in report.metrics.items()}


def scored(model, batches, **options):
    return metrix.score(model, batches, **options).metrics


def collected(model, batches, **options):
    return quant.collect_statistics(model, batches, **options).metrics


@pytest.fixture(params=[scored, compared, collected])
def values(request):
    return request.param


@pytest.mark.parametrize("from_logits", [None, True, False])
def test_a_language_model_gets_its_perplexity(values, from_logits):
    model = with_softmax(language_model) if from_logits is False else language_model
    logs = scipy.special.log_softmax(TABLE[IDS[:, :-1]] @ HEAD, axis=-1)
    expected = np.exp(-np.take_along_axis(logs, IDS[:, 1:, None], -1).mean())
    found = values(model, [IDS], task="next_token", from_logits=from_logits)
    assert found == {"perplexity": pytest.approx(expected, rel=1e-5)}


def test_embeddings_have_no_default_metric(values):
    assert values(classifier, BATCHES, task="embedding") == {}


@pytest.mark.parametrize(
    ("model", "from_logits", "fault"),
    [
        (classifier, False, "some are negative"),
        (with_softmax(classifier), True, "as a softmax gives"),
        (lambda x: classifier(x).argmax(1), True, "these outputs are not"),
    ],
)
def test_outputs_that_contradict_from_logits_are_refused(values, model, from_logits, fault):
    with pytest.raises(ValueError, match=fault):
        values(model, BATCHES, from_logits=from_logits)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"task": "embedding", "from_logits": True}, "is for class scores"),
        ({"from_logits": "false"}, "from_logits must be one of None, True, False"),
    ],
)
def test_a_from_logits_that_means_nothing_is_refused(values, options, fault):
    with pytest.raises(ValueError, match=fault):
        values(classifier, BATCHES, **options)


def test_devices_change_no_value(values):
    assert values(classifier, BATCHES, devices=4) == values(classifier, BATCHES)
    with pytest.raises(ValueError, match="distinct devices"):
        values(classifier, BATCHES, devices=[])


def test_compare_splits_the_rows_and_counts_no_padding():
    shares = set()

    def candidate(x):
        shares.add(x.addressable_shards[0].data.shape)
        return classifier(x).round()

    report = metrix.compare(classifier, candidate, BATCHES, devices=4)
    assert shares == {(4, 5), (2, 5)}
    alone = metrix.compare(classifier, lambda x: classifier(x).round(), BATCHES)
    assert report.num_examples == 22
    assert report.kl_divergence == pytest.approx(alone.kl_divergence, rel=1e-5)
    assert report.metrics["accuracy"].interval == alone.metrics["accuracy"].interval


def test_statistics_from_several_devices_are_those_from_one(tmp_path):
    for devices in (None, 4):
        stats = quant.collect_statistics(classifier, BATCHES, [], devices=devices)
        stats.save(tmp_path / f"{devices}.json")
    several, one = (json.loads((tmp_path / f"{x}.json").read_text())["tensors"] for x in (4, None))
    for name, summary in one.items():
        np.testing.assert_allclose(several[name].pop("sums"), summary.pop("sums"), atol=1e-4)
    assert several == one
    int8 = quant.quantize_model(classifier, stats)
    assert "Error by layer" in metrix.compare(classifier, int8, BATCHES, devices=4).to_html()
