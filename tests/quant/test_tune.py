import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metrix.quant._search.halves import Half
from metrix.quant._search.layers import fewest

import metrix
from metrix import quant
from metrix.quant._backends import as_quantizable

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1024, 4)).astype(np.float32)
BATCHES = [(x, x.argmax(1)) for x in np.split(X, 4)]
OFFSET = np.float32([500, 0, 0, 0])


def network(weights, x):
    """It gives back its inputs. An offset wastes the codes of one layer; another is only wide."""
    x = 1e4 * x @ weights["wide"] / 1e4
    x = (x + OFFSET) @ weights["fragile"] - OFFSET
    return x @ weights["last"]


WEIGHTS = {name: np.eye(4, dtype=np.float32) for name in ("wide", "fragile", "last")}
MODEL = as_quantizable(functools.partial(network, WEIGHTS))


@pytest.fixture(scope="module")
def stats():
    return quant.collect_statistics(MODEL, BATCHES)


def examples(batches):
    return sorted(row.tobytes() for batch in batches for row in batch.inputs)


def test_only_the_harmful_layer_returns_to_float(stats, capsys):
    int8, report = quant.tune(MODEL, stats, BATCHES, max_drop=0.05)
    assert list(int8.float_layers) == ["fragile"]
    assert report.verdict() == "pass"
    assert "1 of 3 layers back in float: 'fragile'" in str(report)
    assert "layer 2 of 3, fragile" in capsys.readouterr().err
    assert "<td>fragile</td><td>float32</td>" in report.to_html()
    replayed = metrix.score(quant.quantize_model(MODEL, plan=int8.plan), Half(BATCHES, 1))
    assert replayed.metrics["accuracy"] == report.metrics["accuracy"].candidate
    assert replayed.num_examples == report.num_examples


def test_a_budget_that_is_met_at_once_adds_nothing_to_ignore(stats, capsys):
    int8, _ = quant.tune(MODEL, stats, BATCHES, max_drop=0.9, ignore="last", progress=False)
    assert list(int8.float_layers) == ["last"]
    assert capsys.readouterr() == ("", "")


def test_it_says_when_the_budget_cannot_be_met(stats):
    with pytest.warns(RuntimeWarning, match="can't be met"):
        int8, report = quant.tune(MODEL, stats, BATCHES, max_drop=0.01, ignore=["wide", "last"])
    assert (int8.precisions["fragile"], report.verdict()) == ("int8", "fail")
    assert "can't be met" in str(report)


def test_the_halves_are_apart_and_survive_a_shuffle():
    shuffled = [(x, x.argmax(1)) for x in np.array_split(RNG.permutation(X), 7)]
    tuning, judging = (examples(Half(BATCHES, side)) for side in (0, 1))
    assert sorted(tuning + judging) == sorted(row.tobytes() for row in X)
    assert 450 < len(tuning) < 574
    assert examples(Half(shuffled, 0)) == tuning
    assert all((batch.inputs.argmax(1) == batch.labels).all() for batch in Half(shuffled, 1))


def test_a_cluster_lies_in_one_half_and_a_budget_may_be_relative(stats):
    batches = [metrix.Batch(x, y, cluster=np.arange(len(x)) % 100) for x, y in BATCHES]
    sides = [{int(x) for batch in Half(batches, side) for x in batch.cluster} for side in (0, 1)]
    assert sorted([*sides[0], *sides[1]]) == list(range(100))
    int8, report = quant.tune(MODEL, stats, batches, max_drop="20%", progress=False)
    assert (list(int8.float_layers), report.verdict().max_drop) == (["fragile"], 0.2)
    assert report.metrics["accuracy"].interval[0] < -2 / len(sides[1])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(0, 60))
def test_the_search_meets_the_budget_with_nothing_to_spare(harms, budget):
    harm = {str(index): each for index, each in enumerate(harms)}

    def drop(in_float):
        return sum(each for name, each in harm.items() if name not in in_float)

    chosen = fewest(list(harm)[:-1], drop, budget)
    assert len(chosen) < len(harm)
    if harms[-1] <= budget:
        assert drop(chosen) <= budget
        assert all(drop(chosen - {name}) > budget for name in chosen)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": iter(BATCHES)}, "read only once"),
        ({"batches": [X[:256]]}, "give the batches labels"),
        ({"batches": [(X[:1], [0])]}, "too few distinct examples"),
        ({"stats": None}, "needs statistics"),
        ({"max_drop": -1}, "max_drop must be"),
        ({"metric": "f1"}, "choose from 'accuracy'"),
    ],
)
def test_bad_arguments(stats, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quant.tune(MODEL, **{"stats": stats, "batches": BATCHES, "max_drop": 0.01} | changes)


def test_a_shift_that_all_logits_share_does_not_hide_a_layers_error():
    weight = np.eye(4, dtype=np.float32)

    def error_db(shift, metrics):
        def model(x):
            return x @ weight + shift

        report = metrix.compare(model, quant.quantize_model(model), BATCHES[:1], metrics)
        return float(re.search(r"<td>([\d.]+) dB</td>", report.to_html())[1])

    assert error_db(100, "acc") == pytest.approx(error_db(0, "acc"), abs=0.11)
    assert error_db(100, "mean") > error_db(0, "mean") + 30


@pytest.mark.parametrize("metric", ["agreement", "kl_divergence", "cosine"])
def test_it_aims_at_the_float_models_outputs_without_labels(stats, metric):
    unlabelled = [x for x, _ in BATCHES]
    int8, report = quant.tune(
        MODEL, stats, unlabelled, max_drop=0.04, metric=metric, progress=False
    )
    assert list(int8.float_layers) == ["fragile"]
    assert (report.verdict(), report.verdict().metric) == ("pass", metric)


def test_it_aims_at_the_perplexity_of_a_language_model():
    def model(ids):
        return network(WEIGHTS, 3 * jax.nn.one_hot(ids, 4) + 0.4)

    model, ids = as_quantizable(model), RNG.integers(0, 4, (512, 3)).repeat(3, axis=1)
    statistics = quant.collect_statistics(model, [ids])
    _, report = quant.tune(
        model, statistics, [ids], max_drop=0.1, task="next_token", progress=False
    )
    assert (report.verdict(), report.verdict().metric) == ("pass", "perplexity")
    assert report.num_tokens == 8 * report.num_examples
