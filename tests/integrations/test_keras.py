import keras
import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

import metrix
from metrix.integrations.keras import KerasMetric

pytestmark = pytest.mark.usefixtures("quick_compiles")


def passing_through(shape, *layers, **options):
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(3, name="out")])
    model.set_weights([np.eye(3), np.zeros(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


def test_weights_masks_and_a_saved_model(rng, tmp_path):
    scores, labels = rng.normal(size=(12, 5, 3)), rng.integers(3, size=(12, 5))
    weights, keep = rng.uniform(size=(12, 5)), rng.uniform(size=(12, 5)) < 0.7
    scores[~keep] = 0
    metric = KerasMetric(["accuracy", metrix.F1(num_classes=3, average=None)], prefix="tag_")
    model = passing_through((5, 3), keras.layers.Masking(), weighted_metrics=[metric])
    steps = []
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(logs))
    # In training, Keras gives no metric the mask.
    run = model.fit(scores, labels, 4, 2, 0, [record], sample_weight=weights * keep)

    rows, weighted = (labels[keep], scores.argmax(-1)[keep]), {"sample_weight": weights[keep]}
    expected = {
        f"tag_f1_per_class/{i}": x for i, x in enumerate(f1_score(*rows, average=None, **weighted))
    }
    expected["tag_accuracy"] = accuracy_score(*rows, **weighted)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    evaluated = loaded.evaluate(scores, labels, 12, 0, weights, return_dict=True)
    for found in (steps[-1], {name: x[-1] for name, x in run.history.items()}, evaluated):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_bad_label_raises_after_the_epoch_and_leaves_the_model_whole():
    model = passing_through((3,), metrics=[KerasMetric("accuracy")])
    with pytest.raises(metrix.InvalidInputError, match="accuracy"):
        model.fit(np.eye(3), np.array([0, 1, 7]), verbose=0)
    assert model.get_weights()[0].shape == (3, 3)


def test_what_cannot_work_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="works only through update"):
        KerasMetric(lambda labels, preds: 0.0)
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=jax"):
        KerasMetric("accuracy")
