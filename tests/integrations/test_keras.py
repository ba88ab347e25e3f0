from pathlib import Path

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
    run = model.fit(scores, labels, 4, 2, 0, [record], sample_weight=weights)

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


def doubling(outputs=1, **options):
    """Of `ROWS`, the first output is off by 1 and 3, and the second by 2 and 6."""
    x = keras.Input((1,))
    named = [keras.layers.Rescaling(i + 1, name="ab"[i])(x) for i in range(outputs)]
    model = keras.Model(x, named if outputs > 1 else named[0])
    model.compile("sgd", ["mse"] * outputs, **options)
    return model


ROWS, ZEROS, WEIGHTS = np.array([[1.0], [3.0]]), np.zeros((2, 1)), np.array([3.0, 1.0])


def test_evaluate_lists_values_in_the_order_given():
    model = doubling(metrics=[KerasMetric(["mse", "mae"]), "mape", KerasMetric("max")])
    assert model.evaluate(ROWS, 2 * ROWS, verbose=0) == [5, 5, 2, 50, 3]


def test_beside_a_metric_of_kerass_that_cannot_be_read_before_an_update():
    model = doubling(metrics=[keras.metrics.R2Score(), KerasMetric("r2")])
    assert model.evaluate(ROWS, 2 * ROWS, verbose=0) == [5, -0.25, -0.25]


def test_a_released_file_loads():
    model = keras.saving.load_model(Path(__file__).parents[1] / "fixtures/keras_model_v0_2.keras")
    found = model.evaluate(ROWS, ZEROS, verbose=0, return_dict=True)
    assert found == {"loss": 5, "p_mse": 5, "p_mae": 2}


@pytest.mark.parametrize("outputs", [1, 2])
def test_one_metric_in_several_places_logs_what_kerass_own_do(outputs):
    def logs(metric):
        model = doubling(outputs, metrics=[metric] * outputs, weighted_metrics=[metric] * outputs)
        return model.evaluate(ROWS, [ZEROS] * outputs, 1, 0, [WEIGHTS] * outputs, return_dict=True)

    assert logs(KerasMetric("mae")) == logs("mae")


def test_names_that_are_taken_are_numbered_and_a_prefix_stands_for_the_output():
    ours = KerasMetric([metrix.MSE(name="mae"), metrix.Max(name="a_loss")])
    again = KerasMetric(metrix.Max(name="loss"), prefix="a_")
    model = doubling(2, metrics={"a": [ours, "mae"], "b": again})
    assert model.evaluate(ROWS, [ZEROS] * 2, verbose=0, return_dict=True) == {
        **{"loss": 25, "a_loss": 5, "b_loss": 20},
        **{"a_mae_1": 5, "a_a_loss": 3, "a_mae": 2, "a_loss_1": 6},
    }


@pytest.mark.parametrize(("name", "epochs"), [("accuracy", 2), ("cross-entropy", 4)])
def test_early_stopping_knows_each_values_direction(name, epochs):
    metric = KerasMetric(["accuracy", metrix.CrossEntropy(from_logits=True)])
    model = passing_through((3,), metrics=[metric])
    model.optimizer.learning_rate = 0.1
    rows = np.eye(3), np.arange(3)
    stopping = keras.callbacks.EarlyStopping(f"val_{name}", patience=1)
    run = model.fit(*rows, epochs=4, validation_data=rows, callbacks=[stopping], verbose=0)
    assert len(run.epoch) == epochs
    assert stopping.monitor_op(1, 0) == (name == "accuracy")
    assert metric.result()[name] == run.history[f"val_{name}"][-1]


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
