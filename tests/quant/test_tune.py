import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metrix
from metrix import quant
from metrix._scoring.report.report import Pair
from metrix.quant._backends import as_quantizable
from metrix.quant._search.ladder import Ladder
from metrix.quant._search.parts import Part

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1024, 4)).astype(np.float32)
BATCHES = [(x, x.argmax(1)) for x in np.split(X, 4)]
OFFSET = np.float32([500, 0, 0, 0])
HALVES = (0, 2, 4, 6), (1, 3, 5, 7)
PLAIN_INT8 = {"weights": "int8", "activations": "int8", "smooth": None, "progress": False}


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


DEEP = {name: RNG.standard_normal((64, 64), "f4") / 8 for name in ("main", "minor", "head")}
ROWS = list(RNG.standard_normal((2, 256, 64), "f4"))
BY_COSINE = {"batches": ROWS, "metric": "cosine", "progress": False}


@as_quantizable
def deep(x):
    return (x @ DEEP["main"] + x @ DEEP["minor"]) @ DEEP["head"]


def cosine_drop(model):
    x = np.random.default_rng(1).standard_normal((512, 64), "f4")
    a, b = np.float64(deep(x)), np.float64(model(x))
    return 1 - np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def test_a_looser_budget_gives_a_smaller_mix_that_holds_on_new_examples(tmp_path):
    budgets = 0.03, 0.07
    options = BY_COSINE | {"rounding": "nearest"}
    models = [quant.tune(deep, max_drop=each, **options)[0] for each in budgets]
    assert set(models[1].precisions.values()) == {"int4"}
    assert all(cosine_drop(it) < budget for it, budget in zip(models, budgets, strict=True))
    assert models[1].weight_bytes() <= models[0].weight_bytes()


def test_only_the_harmful_layer_returns_to_float(stats, capsys):
    options = PLAIN_INT8 | {"progress": True}
    int8, report = quant.tune(MODEL, stats, BATCHES, max_drop=0.1, **options)
    assert list(int8.float_layers) == ["fragile"]
    assert report.verdict() == "pass"
    assert "2 of 3 layers in int8" in str(report)
    assert "metrix: held out, at " in capsys.readouterr().err
    replayed = metrix.score(
        quant.quantize_model(MODEL, plan=int8.plan), Part(BATCHES, (1, 3, 5, 6, 7))
    )
    assert replayed.metrics["accuracy"] == report.metrics["accuracy"].candidate
    assert replayed.num_examples == report.num_examples


def test_a_budget_that_is_met_at_once_adds_nothing_to_ignore(stats, capsys):
    int8, _ = quant.tune(MODEL, stats, BATCHES, max_drop=0.9, ignore="last", progress=False)
    assert list(int8.float_layers) == ["last"]
    assert capsys.readouterr() == ("", "")


def test_a_budget_that_cannot_be_met_raises_with_the_nearest_miss(stats):
    with pytest.raises(quant.BudgetError, match="can't be met") as caught:
        quant.tune(MODEL, stats, BATCHES, max_drop=0.01, ignore=["wide", "last"], **PLAIN_INT8)
    miss = caught.value
    assert (miss.model.precisions["fragile"], miss.report.verdict()) == ("int8", "fail")


def test_too_few_examples_for_a_pass_are_named_as_the_cause():
    with pytest.raises(quant.BudgetError, match=r"too few to show.* more examples in all"):
        quant.tune(MODEL, batches=[(X[:64], X[:64].argmax(1))], max_drop=0.01, progress=False)


def test_gptq_never_rounds_for_the_examples_that_judge_it():
    """These examples span few directions, along which GPTQ can remove nearly all the error."""
    rows = [ROWS[0][:48]]
    stats = quant.collect_statistics(deep, rows)
    options = BY_COSINE | {"batches": rows, "weights": "int4"}
    model, report = quant.tune(deep, stats, max_drop=0.9, **options)
    assert {it.rounding for it in model.plan.layers} == {"gptq"}
    assert 1 - report.cosine == pytest.approx(cosine_drop(model), rel=0.25)


@pytest.mark.parametrize("inputs", [None, "int8"])
def test_by_speed_takes_the_form_that_ran_faster(inputs, monkeypatch):
    def compare(baseline, candidate, *arguments, **options):
        speed = 2 if candidate.plan.layers[0].activations == inputs else 1
        report = metrix.compare(baseline, candidate, *arguments, **options)
        return dataclasses.replace(report, examples_per_second=Pair(1, speed))

    monkeypatch.setattr("metrix.quant._search.tune.compare", compare)
    model, _ = quant.tune(deep, max_drop=0.5, by="speed", **BY_COSINE)
    assert {it.activations for it in model.plan.layers} == {inputs}


def test_the_halves_are_apart_and_survive_a_shuffle():
    shuffled = [(x, x.argmax(1)) for x in np.array_split(RNG.permutation(X), 7)]
    tuning, judging = (examples(Part(BATCHES, half)) for half in HALVES)
    assert sorted(tuning + judging) == sorted(row.tobytes() for row in X)
    assert 450 < len(tuning) < 574
    assert examples(Part(shuffled, HALVES[0])) == tuning
    assert all(
        (batch.inputs.argmax(1) == batch.labels).all() for batch in Part(shuffled, HALVES[1])
    )


def test_a_text_keeps_its_part_however_its_batch_is_padded():
    ids = RNG.integers(2, 1000, (64, 4))

    def texts_in_the_part(width):
        padded = np.pad(ids, [(0, 0), (0, width - 4)], constant_values=1)
        part = Part([{"input_ids": padded, "attention_mask": np.int64(padded > 1)}], HALVES[0])
        return [row[:4].tolist() for batch in part for row in batch.inputs["input_ids"]]

    assert 16 < len(texts_in_the_part(4)) < 48
    assert texts_in_the_part(7) == texts_in_the_part(4)


def test_a_cluster_lies_in_one_half_and_a_budget_may_be_relative(stats):
    batches = [metrix.Batch(x, y, cluster=np.arange(len(x)) % 100) for x, y in BATCHES]
    sides = [{int(x) for batch in Part(batches, half) for x in batch.cluster} for half in HALVES]
    assert sorted([*sides[0], *sides[1]]) == list(range(100))
    int8, report = quant.tune(MODEL, stats, batches, max_drop="20%", **PLAIN_INT8)
    assert (list(int8.float_layers), report.verdict().max_drop) == (["fragile"], 0.2)
    assert report.metrics["accuracy"].interval[0] < -2 / len(sides[1])


@given(st.integers(1, 600), st.integers(0, 600))
def test_the_search_ends_near_the_lowest_rung_that_passes(rungs, lowest):
    tried = []
    Ladder.search(range(rungs), lambda rung: tried.append(rung) or rung >= lowest, 8)
    assert len(set(tried)) == len(tried) <= 8
    if lowest < rungs:
        assert min(rung for rung in tried if rung >= lowest) <= lowest + rungs // 64
    else:
        assert tried[-1] == rungs - 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": iter(BATCHES)}, "read only once"),
        ({"batches": [X[:256]]}, "give the batches labels"),
        ({"batches": [(X[:1], [0])]}, "too few distinct examples"),
        ({"batches": None}, "needs examples"),
        ({"by": "price"}, "by must be"),
        ({"ignore": "absent"}, "matches no layer"),
        ({"max_drop": -1}, "max_drop must be"),
        ({"metric": "f1"}, "choose from 'accuracy'"),
    ],
)
def test_bad_arguments(stats, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quant.tune(MODEL, **{"stats": stats, "batches": BATCHES, "max_drop": 0.01} | changes)


@pytest.mark.parametrize("metric", ["agreement", "kl_divergence", "cosine"])
def test_it_aims_at_the_float_models_outputs_without_labels(stats, metric):
    unlabelled = [x for x, _ in BATCHES]
    int8, report = quant.tune(MODEL, stats, unlabelled, max_drop=0.08, metric=metric, **PLAIN_INT8)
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
