import logging
import math

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from examples import language_model as example

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_resumed_run_has_the_values_of_the_whole_text(monkeypatch, tmp_path, caplog):
    for name, value in {"WIDTH": 8, "LAYERS": 1, "LENGTH": 8, "WINDOW": 2}.items():
        monkeypatch.setattr(example, name, value)
    monkeypatch.setattr(example, "optimizer", optax.sgd(0.0))
    caplog.set_level(logging.INFO, "metrix")
    text = example.topics["assignment"][:6000]
    assert example.train(text, tmp_path, epochs=1, stop_after=2) == {}
    example.metrics.reset()
    values = example.train(text, tmp_path, epochs=1)[0]
    assert "tokens/sec" in caplog.text

    tokens, sizes = example.tokenize(text)
    assert sizes.sum() == len(text.encode())
    count = (len(tokens) - 1) // 8 * 8
    assert count % (8 * example.BATCH_SIZE), "the last batch should be padded"
    logits = jax.jit(example.forward)(example.new_params(), tokens[:count].reshape(-1, 8))
    logits, labels = np.asarray(logits, np.float64).reshape(count, -1), tokens[1 : count + 1]
    nats = -log_softmax(logits, axis=1)[np.arange(count), labels].sum()
    expected = {
        "loss": nats / count,
        "accuracy": np.mean(logits.argmax(1) == labels),
        "perplexity": math.exp(nats / count),
        "tokens": count,
        "bits_per_byte": nats / math.log(2) / sizes[1 : count + 1].sum(),
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-5)
