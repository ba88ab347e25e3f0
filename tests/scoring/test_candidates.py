"""Several candidates against one baseline."""

import json
import re
import types

import numpy as np
import pytest

import metrix
from metrix._models import Model
from metrix._scoring import stopwatch
from tests.scoring.test_html import Page

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.random.default_rng(0).normal(size=(1000, 6)).astype(np.float32)
BATCHES = [(x, x.argmax(axis=1)) for x in np.split(X, 5)]
METRICS = ["acc", metrix.CrossEntropy(from_logits=True)]
CLOCK = types.SimpleNamespace(now=0.0)
ODD_NAME = "<i>small</i>\x1b"


class Rounding(Model):
    """Rounds its inputs to multiples of `step`, and takes `seconds` by `CLOCK`."""

    def __init__(self, step, size, seconds):
        self.step, self.size, self.seconds, self.calls = step, size, seconds, 0

    def __call__(self, x):
        self.calls += 1
        CLOCK.now += self.seconds
        return np.round(x / self.step) * self.step

    def weight_bytes(self, inputs=None):
        return self.size


@pytest.fixture(scope="module")
def models():
    return Rounding(1e-6, 4000, 4), {
        "ruined": Rounding(2, 100, 1),
        ODD_NAME: Rounding(0.02, 500, 8),
        "fast": Rounding(0.001, 1000, 2),
    }


@pytest.fixture(scope="module")
def table(models):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: CLOCK.now))
        table = metrix.compare(*models, iter(BATCHES), METRICS)
    assert [each.calls for each in (models[0], *models[1].values())] == [5] * 4
    return table


def test_each_report_is_the_one_that_the_candidate_gets_alone(models, table):
    assert list(table) == list(models[1])
    alone = metrix.compare(models[0], models[1][ODD_NAME], BATCHES, METRICS)
    found, expected = (json.loads(each.to_json()) for each in (table[ODD_NAME], alone))
    for name in ("metrics", "intervals", "kl_p99", "snr_db", "weight_bytes", "num_examples"):
        assert found[name] == expected[name]


def test_the_best_is_the_fastest_or_smallest_that_passes(table):
    assert table.best(max_drop=0.03, by="speed") == "fast"
    assert table.best(max_drop=0.03, by="size") == ODD_NAME
    assert table.best(max_drop=0.9, by="size") == "ruined"
    assert table.best(max_drop=1e-6, by="size", metric="kl_divergence") == "fast"
    assert table.best(max_drop=0) is None
    assert json.loads(table.to_json(max_drop=0.03))["best"] == {"size": ODD_NAME, "speed": "fast"}


def test_the_table_has_the_best_quality_first_and_says_who_is_slower(table):
    rows = [re.split(r"\s{2,}", line) for line in str(table).splitlines()[3:]]
    assert [(row[0], *row[-3:]) for row in rows[1:]] == [
        ("fast", "1 kB", "100", "2.00x faster"),
        ("<i>small</i>\\x1b", "500 B", "25", "2.00x slower"),
        ("ruined", "100 B", "200", "4.00x faster"),
    ]


def test_the_page_plots_quality_against_size_and_speed(table):
    text = table.to_html(max_drop=0.03)
    page = Page(text)
    assert "<i>small</i>\\x1b" in page.texts
    assert not {"i", "script", "link", "img"} & set(page.tags)
    points = re.findall(r'class="point (\w+)"><circle cx="([\d.]+)" cy="([\d.]+)"', text)
    assert [kind for kind, _, _ in points] == ["baseline", "pass", "pass", "fail"] * 2
    x, y = np.float64([point[1:] for point in points]).T
    accuracies = [1, *sorted(each.metrics["accuracy"].candidate for each in table.values())[::-1]]
    assert np.corrcoef(x[:4], [4000, 1000, 500, 100])[0, 1] > 0.9999
    assert np.corrcoef(x[4:], [50, 100, 25, 200])[0, 1] > 0.9999
    assert np.corrcoef(y[:4], accuracies)[0, 1] < -0.9999


def test_a_broken_candidate_comes_last_and_an_unknown_size_is_not_guessed():
    models = {"broken": lambda x: x * np.nan, "same": np.asarray, "too": np.array}
    table = metrix.compare(np.asarray, models, [X], task="embedding")
    assert str(table).splitlines()[-1].split()[:2] == ["broken", "nan"]
    assert table["broken"].verdict() == "fail"
    (chart,) = re.findall("(?s)<svg.*?</svg>", table.to_html(max_drop=0.01))
    assert "nan" not in chart
    with pytest.raises(ValueError, match="size of 'same' could not be measured"):
        table.best(by="size")


def test_bad_arguments(table):
    with pytest.raises(KeyError, match="choose from"):
        table["int4"]
    with pytest.raises(ValueError, match="by must be one of 'speed', 'size'"):
        table.best(by="quality")
    with pytest.raises(TypeError, match="in a dict by name"):
        metrix.compare(np.abs, [np.abs], [X])
    for candidates in ({}, {8: np.abs}):
        with pytest.raises(ValueError, match="name one or more candidates"):
            metrix.compare(np.abs, candidates, [X])
    with pytest.raises(ValueError, match=r"those of 'cut' \(1000, 2\)"):
        metrix.compare(np.abs, {"whole": np.abs, "cut": lambda x: x[:, :2]}, [X])
