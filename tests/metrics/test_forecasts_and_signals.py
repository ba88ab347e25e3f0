"""Forecasts, clusters, waveforms and whole pictures, against their references."""

import numpy as np
import pytest
from scipy import ndimage, stats
from sklearn import metrics as sk

import metrix
from tests import routes
from tests.metrics.feeding import assert_close, value

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_errors_and_concordance(rng):
    y = 1e9 + rng.normal(size=100)
    p = y + rng.normal(0.5, size=100)
    assert_close(value(metrix.MaxError(), y, p, parts=2), sk.max_error(y, p))
    assert_close(metrix.evaluate("median_absolute_error", y, p), sk.median_absolute_error(y, p))
    assert_close(value(metrix.MedianAbsoluteError(), y, p), sk.median_absolute_error(y, p), 2**-7)
    wanted = 2 * np.cov(y, p, ddof=0)[0, 1] / (y.var() + p.var() + np.mean(y - p) ** 2)
    assert_close(value(metrix.ConcordanceCorrelation(), y, p, parts=3), wanted)


@pytest.mark.parametrize("power", [-1, 0, 1, 1.5, 2, 3])
def test_tweedie_deviance(rng, power):
    y = rng.poisson(2, 100) + (power >= 2) - 2 * (power <= 0)
    p, weight = abs(y) + rng.random(100) / 100, rng.random(100)
    wanted = sk.mean_tweedie_deviance(y, p, power=power, sample_weight=weight)
    found = value(metrix.TweedieDeviance(power=power), y, p, weight=weight)
    np.testing.assert_allclose(found, wanted, 1e-6)


def test_tweedie_deviance_keeps_to_its_domain():
    metric = metrix.TweedieDeviance(power=2)
    metric.update([0, 1, 1], [1, 0, 1])
    assert metric.invalid_counts() == {"bad_label": 1, "bad_prediction": 1}


def test_crps_is_half_the_squared_energy_distance(rng):
    y, members = rng.normal(size=30), rng.normal(size=(30, 7))
    mask, y[0] = np.arange(7) <= rng.integers(7, size=(30, 1)), -99
    each = [stats.energy_distance([y[at]], members[at, mask[at]]) ** 2 / 2 for at in range(1, 30)]
    members[~mask] = np.nan
    assert_close(value(metrix.CRPS(ignore_label=-99), y, members, mask=mask), np.mean(each))


@pytest.mark.parametrize(("classes", "clusters"), [(3, 5), (1, 1), (1, 4), (5, 1)])
def test_clusters(rng, classes, clusters):
    labels, weight = rng.integers(classes, size=60), rng.integers(3, size=60)
    found = (labels + (rng.random(60) < 0.3) * rng.integers(5, size=60)) % clusters
    rows = labels.repeat(weight), found.repeat(weight)
    wanted = sk.adjusted_rand_score(*rows), sk.normalized_mutual_info_score(*rows)
    both = metrix.create(["ari", "nmi"], num_classes=5)
    assert_close(value(both, labels, found, weight=weight, parts=2), wanted)


def test_ratios_of_signal_to_noise(rng):
    clean = rng.normal(size=(4, 500))
    heard = 0.9 * clean + rng.normal(0, 0.1, clean.shape)
    snr = 10 * np.log10(np.sum(clean**2, 1) / np.sum((heard - clean) ** 2, 1))
    cosines = np.diag(sk.pairwise.cosine_similarity(clean, heard))
    wanted = snr.mean(), np.mean(10 * np.log10(cosines**2 / (1 - cosines**2)))
    assert_close(value(metrix.create(["snr", "si_sdr"], axis=1), clean, heard, parts=2), wanted)
    assert value(metrix.SISDR(), clean, 0 * heard) == -np.inf
    with pytest.raises(metrix.InvalidInputError, match="all zeros"):
        value(metrix.SNR(), 0 * clean, heard)


def ms_ssim(a, b, powers):
    """Wang, Simoncelli and Bovik's formula, for one picture shaped (H, W, C)."""

    def blur(x):
        return ndimage.gaussian_filter(x, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    def halved(x):
        height, width = len(x) // 2, x.shape[1] // 2
        return x[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1).mean((1, 3))

    x, y = blur(a), blur(b)
    factor = (2 * (blur(a * b) - x * y) + 9e-4) / (blur(a * a + b * b) - x * x - y * y + 9e-4)
    if powers[1:]:
        return factor.mean() ** powers[0] * ms_ssim(halved(a), halved(b), powers[1:])
    return np.mean(factor * (2 * x * y + 1e-4) / (x * x + y * y + 1e-4)) ** powers[0]


@pytest.mark.parametrize(
    ("route", "powers", "sizes"),
    [("numpy", (0.2, 0.3, 0.5), (44, 45, 47, 53)), ("xla", (0.4, 0.6), (23,))],
)
def test_ms_ssim_of_pictures_of_several_sizes(rng, route, powers, sizes):
    metric, wanted = metrix.MSSSIM(data_range=1, scale_weights=powers, channel_axis=1), []
    with routes.forced(route):
        for size in sizes:
            a = rng.random((size, size + 3, 2))
            b = 0.7 * a + 0.2 * rng.random(a.shape)
            metric.update(*(x.transpose(2, 0, 1)[None] for x in (a, b)))
            wanted.append(ms_ssim(a, b, powers))
        assert_close(metric.get()[1], np.mean(wanted))


@pytest.mark.parametrize(("name", "score"), [("dice", sk.f1_score), ("iou", sk.jaccard_score)])
def test_a_score_for_each_picture(rng, name, score):
    labels, logits = rng.choice([0, 1, 2, 255], (5, 4, 6)), rng.normal(size=(5, 3, 4, 6))
    labels[0], labels[1] = 0, labels[1] % 2
    logits[0, 0], logits[1, 2] = 9, -9
    each, weight = [1], rng.random(5)
    for y, p in zip(labels[1:], logits.argmax(1)[1:], strict=True):
        y, p = y[y != 255], p[y != 255]
        each.append(score(y, p, labels=sorted({*y, *p} - {0}), average="macro"))
    options = {"num_classes": 3, "classes": [1, 2], "axis": 1, "ignore_label": 255}
    metric = metrix.create(name, per_picture=True, **options)
    found = value(metric, labels, logits, weight=weight, parts=2)
    assert_close(found, np.average(each, weights=weight))


def test_only_a_rightly_empty_picture_scores_1():
    masks, scores = np.zeros((2, 3, 3), bool), np.zeros((2, 1, 3, 3))
    scores[1, 0, 0, 0] = 0.9
    assert metrix.evaluate("dice", masks, scores, threshold=0.5, per_picture=True) == 0.5
