import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytrec_eval
from sklearn.metrics import ndcg_score

import metrix
from tests.metrics.feeding import assert_close, named, value

pytestmark = pytest.mark.usefixtures("quick_compiles", "each_route")


def by_trec_name(**options):
    return {
        "ndcg": metrix.NDCG(ties=options["ties"]),
        "ndcg_cut_5": metrix.NDCG(k=5, ties=options["ties"]),
        "recip_rank": metrix.MRR(**options),
        "map": metrix.MeanAveragePrecision(**options),
        "map_cut_5": metrix.MeanAveragePrecision(k=5, **options),
        "P_30": metrix.PrecisionAtK(k=30, **options),
        "recall_5": metrix.RecallAtK(k=5, **options),
        "success_5": metrix.HitRate(k=5, **options),
    }


@pytest.mark.parametrize("level", [1, 2])
def test_matches_trec_eval_with_ties_masks_and_missing_items(rng, level):
    relevance = rng.choice([0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3], (60, 20))
    scores = np.where(rng.random((60, 20)) < 0.2, -np.inf, rng.integers(-4, 4, (60, 20)))
    mask = rng.random((60, 20)) < 0.8
    # trec_eval breaks ties by the names, from the last to the first.
    qrels, run = (
        {str(q): {str(99 - i): x[q, i].item() for i in np.flatnonzero(kept[q])} for q in range(60)}
        for x, kept in ((relevance, mask), (scores, mask & np.isfinite(scores)))
    )
    metrics = by_trec_name(ties="first", min_relevance=level)
    each = pytrec_eval.RelevanceEvaluator(qrels, set(metrics), level).evaluate(run).values()
    wanted = {name: np.mean([query[name] for query in each]) for name in metrics}
    found = named(metrics, relevance, np.where(mask, scores, np.nan), mask=mask, parts=3)
    assert_close(found, wanted)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ties_give_trec_evals_mean_over_all_orders(rng, dtype):
    relevance = rng.choice([0, 0, 0, 1, 2], (12, 6))
    scores = np.where(rng.random((12, 6)) < 0.1, -np.inf, rng.integers(3, size=(12, 6)))
    qrels, run = {}, {}
    for query, names in itertools.product(range(12), itertools.permutations("abcdef")):
        key = f"{query}{names}"
        qrels[key] = dict(zip(names, relevance[query].tolist(), strict=True))
        run[key] = {n: x for n, x in zip(names, scores[query].tolist(), strict=True) if x >= 0}
    metrics = by_trec_name(ties="average") | {
        "map_cut_2": metrix.MeanAveragePrecision(k=2),
        "success_2": metrix.HitRate(k=2),
    }
    each = pytrec_eval.RelevanceEvaluator(qrels, set(metrics)).evaluate(run).values()
    wanted = {name: np.mean([query[name] for query in each]) for name in metrics}
    assert_close(named(metrics, relevance, scores.astype(dtype)), wanted)


@pytest.mark.parametrize(
    "scores",
    [
        [1.7e9, 1.7e9 + 30, 0],
        [-1e300, 1e-70, 1e-90],
        [2**60, 2**60 + 1, -(2**63)],
        np.uint32([2**31, 2**31 + 1, 0]),
    ],
)
def test_scores_keep_all_their_digits(scores):
    assert metrix.evaluate(["mrr", "ndcg_1"], [[0, 1, 0]], [scores]) == {"mrr": 1, "ndcg_1": 1}


def test_padding_never_joins_a_tie():
    metric = metrix.create(["mrr", "recall_at_1"])
    for width in (1, 2, 4):
        metric.reset()
        metric.update(np.eye(1, width, dtype="u1"), np.zeros((1, width), "u1"))
    assert_close(metric.get()[1], [(1 + 1 / 2 + 1 / 3 + 1 / 4) / 4, 1 / 4])


def test_weighted_ndcg_matches_scikit_learn_inside_jit(rng):
    relevance, scores = rng.integers(1, 5, (40, 12)), rng.normal(size=(40, 12)).astype("f4")
    weight, metric = rng.random(40).astype("f4"), metrix.NDCG(k=4, gain="exponential")
    state = jax.jit(metric.accumulate)(metric.init(), relevance, scores, weight=weight)
    wanted = ndcg_score(2.0**relevance - 1, scores, k=4, sample_weight=weight)
    assert_close(metric.compute(state)["ndcg_4"], wanted)


@pytest.mark.parametrize(
    ("metric", "relevance", "scores", "wanted"),
    [
        (metrix.NDCG(ties="first"), [[0, 2, 0, 3]], [[-0.0, 0.0, -0.0, 0.0]], 0.599243),
        (metrix.NDCG(empty="skip"), [[0, 1, 0], [0, 0, 0]], [[3, 2, 1]] * 2, 0.630930),
        (metrix.NDCG(), [[0, 1, 0], [0, 0, 0]], [[3, 2, 1]] * 2, 0.315465),
        (metrix.NDCG(k=2, gain="exponential"), [[1, 0, 2, 3]], [[4, 3, 2, 1]], 0.112451),
        (metrix.NDCG(gain="exponential"), [[0, 500]], [[2, 1]], 0.630930),
        (metrix.NDCG(k=9), [[1, 0, 1]], [[2, 1, -np.inf]], 0.613147),
        (metrix.RecallAtK(k=9), [[1, 0, 1]], [[2, 1, -np.inf]], 0.5),
        (
            metrix.MeanAveragePrecision(k=2, denominator="at_most_k"),
            [[0, 1, 0, 1, 1]],
            [[5, 4, 3, 2, 1]],
            0.25,
        ),
        (metrix.MRR(ignore_label=-1), [[0, 1, 0, -1, -1]], [[-2, -1, -3, 0, 0]], 1.0),
        (metrix.MRR(), jnp.array([0, 1]), jnp.array([2**24 + 1, 2**24 + 2]), 1.0),
        (metrix.MRR(), [[0, 0], [1, 0]], [[2, 1]] * 2, 0.5),
        (metrix.MRR(), np.eye(100)[[0, 57]], np.zeros((2, 100)), 0.051874),
        (metrix.NDCG(k=10), np.eye(100)[[0, 57]], np.zeros((2, 100)), 0.045436),
    ],
)
def test_cases_that_other_libraries_got_wrong(metric, relevance, scores, wanted):
    assert metrix.evaluate(metric, relevance, scores) == pytest.approx(wanted, abs=1e-6)


def test_any_number_of_items_compiles_a_few_programs(rng, compilations):
    metric, ranks = metrix.MRR(), []
    for width in range(1, 33):
        scores, mask = rng.normal(size=(1, width)), np.arange(width)[None] % 3 != 1
        metric.update(np.eye(1, width), scores, mask=mask)
        ranks.append(1 + np.sum((scores > scores[0, 0]) & mask))
    assert_close(metric.get()[1], np.mean(1 / np.array(ranks)))
    assert len(compilations) <= 4


def test_a_bad_query_is_set_aside_whole():
    metric = metrix.MRR(on_invalid="skip")
    assert value(metric, [[0, 1], [-1, 1], [1, 0]], [[2, 1], [1, 2], [1, np.nan]]) == 0.5
    assert metric.invalid_counts() == {"bad_label": 1, "nan_prediction": 1}
    metric.on_invalid = "raise"
    with pytest.raises(metrix.InvalidInputError, match="relevance that is negative"):
        metric.get()
    with pytest.raises(ValueError, match=r"one shape, \(queries, items\)"):
        metric.update([1], [[0.5, 0.2]])
    with pytest.raises(ValueError, match="weight has shape"):
        metric.update([[0, 1]], [[0.5, 0.2]], weight=[[1, 2]])


@pytest.mark.parametrize(("levels", "gap"), [(4, 0), (4, 1e-12), (40, 1e-12)])
def test_ties_and_near_ties_of_float64_scores(rng, levels, gap):
    relevance = rng.integers(3, size=(40, 30))
    scores = 0.1 + rng.integers(levels, size=(40, 30)) + gap * rng.integers(2, size=(40, 30))
    for k in (1, 5):
        wanted = ndcg_score(relevance, scores, k=k)
        assert_close(metrix.evaluate("ndcg", relevance, scores, k=k), wanted)
