import functools
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import metrix
from metrix import quant

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 6)).astype(np.float32)
LAYER, METRIC = '<b title="x">first & "best"</b>', "<i>top-1</i>\n"
WEIGHTS = {LAYER: np.eye(6, dtype=np.float32), "last": RNG.normal(size=(6, 6)).astype(np.float32)}


def network(weights, x):
    return x @ weights[LAYER] @ weights["last"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def compared():
    model = functools.partial(network, WEIGHTS)
    int8 = quant.quantize_model(model, quant.collect_statistics(model, [X]), method="minmax")
    return int8, metrix.compare(
        model, int8, [(X, model(X).argmax(1))], metrix.Accuracy(name=METRIC)
    )


def test_the_page_stands_alone_and_names_stay_text(compared, tmp_path):
    text = compared[1].to_html(tmp_path / "report.html", max_drop=0.5)
    page = Page(text)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == text
    assert {"pass", LAYER, "<i>top-1</i>\\n"} <= set(page.texts)
    assert not {"b", "i", "script", "link", "img"} & set(page.tags)
    assert not {"src", "href", "title"} & page.attributes
    assert "url(" not in text


def test_the_page_shows_each_layers_error_and_range(compared):
    int8, report = compared
    page = Page(report.to_html())
    scale = (X.max() - X.min()) / 255
    exact, rounded = X, np.rint(X / scale) * scale  # The first weight is the identity.
    signal = np.sum((exact - np.median(exact, axis=0)) ** 2, axis=1)
    expected = -10 * np.log10(np.mean(np.sum((exact - rounded) ** 2, axis=1) / signal))
    cells = page.texts[page.texts.index(LAYER) :]
    assert float(re.fullmatch(r"(.*) dB", cells[3])[1]) == pytest.approx(expected, abs=0.2)
    assert page.tags.count("figure") == 2
    assert " {:.3g} to {:.3g}, 0.00% clipped".format(*int8.plan.layers[0].range) in page.texts


def test_any_two_models_get_a_page_even_without_labels():
    page = Page(metrix.compare(np.asarray, np.negative, [X]).to_html())
    assert "no verdict" in page.texts
    assert "figure" not in page.tags
