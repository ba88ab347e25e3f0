"""The library's messages, as it words them, name flags once the command has respelled them."""

import re

import numpy as np
import pytest

import metrix
from metrix import quant
from metrix._cli.output import describe

X, Y = np.float32([[2, -1, 0], [0, 3, 1]]), np.array([0, 1])
WEIGHT = np.eye(3, dtype=np.float32)


def model(x):
    return x @ WEIGHT


def compared(*batch, **options):
    return metrix.compare(model, model, [batch], **options)


def quantized(**options):
    return quant.quantize_model(model, quant.collect_statistics(model, [X]), **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: compared(X, from_logits=False), "^--probabilities says"),
        (lambda: compared(X, from_logits=False, task="embedding"), "^--probabilities is for"),
        (lambda: compared(X).verdict(), "or give to --judge-by one of"),
        (lambda: compared(X, Y).verdict(metric="cosine"), "or give --task embedding$"),
        (lambda: compared(X, Y + 1).verdict("1%"), "give --max-drop in the metric's"),
        (lambda: compared(abs(X) / 9).verdict(metric="kl_divergence"), "--metrics ce:from_logits"),
        (lambda: compared(X, X), "Pass --metrics, such as mse, acc:threshold=0.5"),
        (lambda: metrix.score(lambda x: ["a", "b"], [(X, Y)]), "numbers. Score .* from Python$"),
        (lambda: compared(X, task="next_token"), "^--task next_token needs"),
        (lambda: compared(X, provider="cuda"), "^--provider cuda is for"),
        (lambda: compared(X, X, metrics="r2"), "NAME:num_outputs=3 .*NAME:pooled=true"),
        (lambda: compared(X, Y - 1), "or --metrics NAME:ignore_label=VALUE. To read"),
        (lambda: metrix.F1(average="macro"), "needs --metrics NAME:num_classes=VALUE, and"),
        (lambda: quantized(embeddings="int8"), "^--embeddings int8 would"),
        (lambda: quantized(ignore="head"), "^'head' matches no layer"),
        (lambda: quantized(symmetric=True, activations=None), "^--symmetric .* --activations none"),
    ],
)
def test_a_remedy_names_a_flag(call, words):
    with pytest.raises(ValueError, match="=") as caught:
        call()
    assert re.search(words, describe(caught.value))


@pytest.mark.parametrize(
    "folder", ["smooth=0.5", "block_size=32,smooth=0.5", "symmetric=True", "ignore=head", "task=-1"]
)
def test_a_path_that_looks_like_a_keyword_is_left_alone(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "plan.json").write_text("{")
    with pytest.raises(ValueError, match="cut short") as caught:
        quant.Plan.load(f"{folder}/plan.json")
    assert describe(caught.value).startswith(f"{folder}/plan.json is cut short")


def test_a_models_own_error_is_left_alone():
    def broken(x):
        raise ValueError("weights=3 is too few; pass axis=1")

    with pytest.raises(ValueError, match="too few") as caught:
        metrix.score(broken, [X])
    assert describe(caught.value) == "weights=3 is too few; pass axis=1"
