"""How often `compare`'s intervals hold the truth, how often it passes wrongly, and how wide it is.

A run hands the folds' totals straight to metrix's statistics, which is much quicker than calling
`compare`. The first runs of each case call that too, and stop the suite if the intervals differ.
"""

import warnings

import numpy as np
from scipy import stats

import metrix
from benchmarks.harmed_models import CLUSTER_SIZE, HARMS, METRICS, Population, mean, sums
from benchmarks.harness import print_table
from metrix._metrics.wrappers.bootstrap import most_folds
from metrix._scoring.jackknife import FOLDS
from metrix._scoring.summaries import DIVERGENCE
from metrix._statistics.estimates import Estimate, leverage_of
from metrix._statistics.intervals import Jackknife, difference
from metrix._statistics.proportions import Flips
from metrix.accumulators._folds import fold_of

RUNS, CHECKED_RUNS, POPULATION = 1000, 2, 200_000
SIZES = (10, 100, 1000, 10_000)


def estimate(population: Population, totals, clusters) -> Estimate:
    metric, _, _, _, value, support = population
    count = FOLDS if metric is None else min(FOLDS, most_folds(metric))
    folds, whole = fold_of(clusters, count), totals.sum(0)
    rests = whole - np.stack([np.bincount(folds, column, count) for column in totals.T], axis=1)
    weights = np.bincount(folds, minlength=count).astype(float)
    leverage = support and leverage_of(support(whole), list(map(support, rests)))
    scale = DIVERGENCE if metric is None else metric._scale()
    return Estimate.of(value(whole), value(whole) - value(rests), weights, scale, leverage)


def interval(population: Population, rows, clusters):
    before, after = (each[rows] for each in population.totals)
    is_accuracy = isinstance(population.metric, metrix.Accuracy) and population.labels.ndim == 1
    if is_accuracy and clusters is None:
        return Flips(int((before > after).sum()), int((before < after).sum()), len(rows)).interval()
    clusters = np.arange(len(rows)) if clusters is None else clusters
    if population.metric is None:
        return Jackknife.of(estimate(population, after, clusters)).interval()
    return difference(*(estimate(population, x, clusters) for x in (before, after))).interval()


def compared(population: Population, rows, clusters):
    """The same interval, as a user gets it."""
    metric, labels, (before, after), *_ = population
    batch = metrix.Batch(rows, None if labels is None else labels[rows], cluster=clusters)
    models = before.__getitem__, after.__getitem__
    report = metrix.compare(*models, [batch], metric, from_logits=None if metric else True)
    return report.metrics[metric.name].interval if metric else report.intervals["kl_divergence"]


def simulate(population: Population, size: int, cluster_size: int = 1, runs: int = RUNS):
    """Coverage, false passes at a limit just under the true drop, and relative width.

    The width is the median interval's, over the range of the middle 95% of the runs' differences.
    """
    rng, value, found = np.random.default_rng(size), population.value, []
    clusters = np.arange(size) // cluster_size if cluster_size > 1 else None
    for run in range(runs):
        first = rng.integers(len(population.totals[0]) // cluster_size, size=size // cluster_size)
        rows = (first[:, None] * cluster_size + np.arange(cluster_size)).ravel()
        low, high = interval(population, rows, clusters)
        if run < CHECKED_RUNS and np.isfinite(low):
            real = compared(population, rows, clusters)
            np.testing.assert_allclose(real, (low, high), atol=0.01 * (high - low))
        before, after = (value(each[rows].sum(0)) for each in population.totals)
        found.append((low, high, after - before))
    low, high, deltas = np.transpose(found)
    before, after = (value(each.sum(0)) for each in population.totals)
    truth = after - before
    passes = high < truth if truth > 0 else low > truth
    spread = np.diff(np.nanquantile(deltas, [0.025, 0.975]))[0]
    # A run without an interval claims nothing, so it doesn't miss.
    return (
        1 - np.mean((low > truth) | (high < truth)),
        passes.mean(),
        np.nanmedian(high - low) / spread,
    )


def cell(coverage, false_passes, width):
    text = f"{coverage:.0%} / {false_passes:.1%} / {width:.1f}"
    return f"**{text}**" if false_passes > 0.05 else text


def by_harm():
    for name, make in METRICS.items():
        for harm, draw in HARMS.items():
            rng = np.random.default_rng(0)
            population = make(rng, draw(rng, POPULATION))
            cluster_size = CLUSTER_SIZE if harm == "clustered" else 1
            yield [name, harm, *(cell(*simulate(population, n, cluster_size)) for n in SIZES)]


def against_student(runs: int = RUNS):
    """On 256 examples with normal differences, each run's width over Student's."""
    rng = np.random.default_rng(0)
    own = rng.normal(3, 0.5, (POPULATION, 1))
    totals = [sums(own), sums(own + rng.normal(0.02, 0.1, own.shape))]
    population, widths = Population(metrix.CrossEntropy(), own, [], totals, mean), []
    for rows in rng.integers(POPULATION, size=(runs, 256)):
        student = stats.ttest_rel(*(each[rows, 0] for each in totals)).confidence_interval()
        widths.append(np.ptp(interval(population, rows, None)) / np.ptp(student))
    return np.quantile(widths, [0.5, 0.95])


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # Ten rows may have no positive, for example.
    header = ["metric", "harm", *(f"{size:,} examples" for size in SIZES)]
    print_table("Coverage / false passes / width", header, by_harm())
    widths = [[f"{each:.2f}" for each in against_student()]]
    print_table("Width over Student's, on 256 examples", ["median", "95th percentile"], widths)
