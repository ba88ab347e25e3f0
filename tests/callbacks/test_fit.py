import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

import metrix
from metrix.callbacks import LogValidationMetricsCallback, ProgressBar, Speedometer, fit

pytestmark = pytest.mark.usefixtures("quick_compiles")

TRAINING = [([0, 1], [0, 1]), ([1, 1], [1, 0]), ([0], [1])]
VALIDATION = [([1, 1, 1, 1], [1, 0, 0, 0])]


def echo(batch):
    return batch


def test_the_lines_and_the_history(clock, log):
    def step(batch):
        clock.now += 1
        return batch

    callbacks = [Speedometer(2, 2), LogValidationMetricsCallback()]
    history = fit(
        step,
        TRAINING,
        "acc",
        epochs=2,
        callbacks=callbacks,
        eval_step=step,
        eval_batches=VALIDATION,
    )
    assert history == [{"train": {"accuracy": 0.6}, "validation": {"accuracy": 0.25}}] * 2
    assert log.messages == [
        line
        for epoch in range(2)
        for line in (
            f"Epoch[{epoch}] Batch [0-2]\tSpeed: 1.50 samples/sec\taccuracy=0.600000",
            f"Epoch[{epoch}] Train-accuracy=0.600000",
            f"Epoch[{epoch}] Time cost=3.000",
            f"Epoch[{epoch}] Validation-accuracy=0.250000",
        )
    ]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 5))
def test_windows_never_change_the_epoch(sizes, frequent):
    rows = np.random.default_rng(len(sizes)).integers(0, 3, (2, sum(sizes)))
    batches = [tuple(part) for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]
    (epoch,) = fit(echo, batches, "accuracy", callbacks=Speedometer(9, frequent))
    assert epoch["train"]["accuracy"] == pytest.approx(accuracy_score(*rows))


def test_one_update_for_each_batch_and_one_read_for_each_epoch(watched):
    fit(echo, TRAINING, watched, epochs=2, callbacks=[Speedometer(2, 50)])
    assert watched.events == ["update", "update", "update", "read"] * 2


@pytest.mark.parametrize(
    ("batch", "value", "size"),
    [
        ((jnp.array([1, 1, 7]), jnp.array([1, 0, 0]), np.array([1, 1, 0])), 0.5, 3),
        (([1, 1], [1, 0], None, [3, 1]), 0.75, 2),
        (({"y": np.array([1, 1])}, {"out": np.array([1, 0])}), 0.5, 2),
        (([np.ones(3), np.ones(1)], [np.ones(3), np.zeros(1)]), 0.75, 4),
    ],
)
def test_what_a_step_may_return(batch, value, size):
    seen = []
    assert fit(echo, [batch], "accuracy", callbacks=seen.append) == [{"train": {"accuracy": value}}]
    assert seen[0].num_examples == size
    assert seen[0].locals["batch"] is batch


def test_a_loss_without_labels():
    assert fit(lambda x: (None, jnp.float32(x)), [1, 2], metrix.Loss()) == [
        {"train": {"loss": 1.5}}
    ]


def test_a_function_gives_each_epochs_batches():
    parts = iter([TRAINING, VALIDATION])
    history = fit(echo, lambda: iter(next(parts)), "accuracy", epochs=2)
    assert [epoch["train"]["accuracy"] for epoch in history] == [0.6, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": iter(TRAINING), "epochs": 2}, "^batches can be read only once"),
        ({"eval_step": echo, "eval_batches": iter([]), "epochs": 2}, "^eval_batches can be read"),
        ({"eval_batches": VALIDATION}, "eval_step must be a function"),
        ({"eval_step": echo}, "eval_batches must be an iterable"),
        ({"callbacks": [Speedometer]}, "a callback is called with"),
        ({"epochs": 1.5}, "epochs must be an integer"),
    ],
)
def test_mistakes_are_refused_before_any_training(options, message):
    steps = []
    with pytest.raises(TypeError, match=message):
        fit(**{"step": steps.append, "batches": TRAINING, "metric": "accuracy", **options})
    assert steps == []


def test_no_batches_and_no_result():
    spent = iter(TRAINING)
    with pytest.raises(ValueError, match="no batch in epoch 1; pass a list"):
        fit(echo, lambda: spent, "accuracy", epochs=2)
    with pytest.raises(TypeError, match=r"must return \(labels, preds\); got NoneType"):
        fit(lambda batch: None, TRAINING, "accuracy")


def test_a_bar_is_finished_by_a_short_epoch_or_an_error(capsys):
    fit(echo, TRAINING, "accuracy", callbacks=ProgressBar(6))
    assert capsys.readouterr().err.endswith("accuracy=0.6\n")
    bar = ProgressBar(6)
    with pytest.raises(TypeError):
        fit(echo, [*TRAINING, None], "accuracy", callbacks=bar)
    assert capsys.readouterr().err.endswith("\n")
