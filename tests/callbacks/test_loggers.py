import collections
import logging
import math
import sys

import jax
import numpy as np
import pytest

import metrix
from metrix.callbacks import (
    BatchEndParam,
    LogValidationMetricsCallback,
    ProgressBar,
    Speedometer,
    log_train_metric,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Constant(metrix.EvalMetric):
    def __init__(self, name, value):
        super().__init__(name)
        self.value = value

    def get(self):
        return self.name, self.value


def run(callbacks, metric, batches, clock, epoch=0, seconds=0.5):
    """Batch n has four rows, of which n % 5 are right. Each callback gets its own param."""
    for nbatch in batches:
        clock.now += seconds
        if metric is not None:
            metric.update([1] * 4, [int(row < nbatch % 5) for row in range(4)])
        for callback in callbacks:
            callback(BatchEndParam(epoch, nbatch, metric, None))


def test_speedometer_logs_windows_and_keeps_the_epoch(clock, log):
    metric = metrix.create(["accuracy", metrix.Loss()])
    run([Speedometer(4, 2)], metric, range(5), clock, epoch=3)
    assert log.messages == [
        "Epoch[3] Batch [0-2]\tSpeed: 8.00 samples/sec\taccuracy=0.250000\tloss=0.250000",
        "Epoch[3] Batch [2-4]\tSpeed: 8.00 samples/sec\taccuracy=0.875000\tloss=0.875000",
    ]
    assert {record.levelno for record in log.records} == {logging.INFO}
    assert metric.get_global()[1] == [0.5, 0.5]


def test_speedometer_without_reset_or_without_a_metric(clock, log):
    run([Speedometer(4, 2, auto_reset=False)], metrix.Accuracy(), range(5), clock)
    run([Speedometer(4, 2)], None, range(3), clock)
    assert log.messages[1:] == [
        "Epoch[0] Batch [0-4]\tSpeed: 8.00 samples/sec\taccuracy=0.500000",
        "Iter[0] Batch [2]\tSpeed: 8.00 samples/sec",
    ]


@pytest.mark.parametrize(
    ("batches", "covered"), [(range(47, 51), "47-50"), (range(0, 51, 10), "0-50")]
)
def test_speed_counts_the_batches_that_were_timed(clock, log, batches, covered):
    run([Speedometer(4, 50)], metrix.Accuracy(), batches, clock, seconds=0.5 * batches.step)
    (line,) = log.messages
    assert f"Batch [{covered}]\tSpeed: 8.00 " in line


def test_time_between_epochs_is_not_counted(clock, log):
    speedometer = Speedometer(4, 2)
    for epoch, batches in enumerate([range(4), range(3), range(3, 5)]):
        clock.now += 1000
        run([speedometer], None, batches, clock, epoch)
    assert [line.split("\t")[1] for line in log.messages] == ["Speed: 8.00 samples/sec"] * 3


def test_a_short_batch_counts_for_its_examples(clock, log):
    speedometer = Speedometer(10, 2)
    for nbatch, size in enumerate([10, 10, 3]):
        clock.now += 1
        speedometer(BatchEndParam(0, nbatch, num_examples=size))
    assert log.messages == ["Iter[0] Batch [2]\tSpeed: 6.50 samples/sec"]


def test_batches_too_quick_for_the_clock(clock, log):
    run([Speedometer(4, 1)], None, range(2), clock, seconds=0)
    assert log.messages == ["Iter[0] Batch [1]\tSpeed: inf samples/sec"]


def test_the_wait_for_the_device_is_timed(clock, log):
    class Slow(metrix.Accuracy):
        def get(self):
            clock.now += 4
            return super().get()

    run([Speedometer(4, 2)], Slow(), range(5), clock, seconds=0)
    assert [line.split("\t")[1] for line in log.messages] == ["Speed: 2.00 samples/sec"] * 2


def test_mxnets_own_param_is_taken(clock, log):
    param = collections.namedtuple("Param", "epoch nbatch eval_metric locals")
    speedometer = Speedometer(4, 1)
    for nbatch in range(2):
        clock.now += 1
        speedometer(param(0, nbatch, None, None))
    assert log.messages == ["Iter[0] Batch [1]\tSpeed: 4.00 samples/sec"]


def test_the_metric_is_read_only_to_log(clock, log, watched):
    run([Speedometer(4, 5), log_train_metric(7)], watched, range(1, 9), clock)
    assert "".join(event[0] for event in watched.events) == "uuuuuruuru"


def test_callbacks_on_one_batch_see_one_window(clock, log):
    callbacks = [Speedometer(4, 2), log_train_metric(2, auto_reset=True), log_train_metric(2)]
    run(callbacks, metrix.create(["accuracy"]), range(1, 5), clock)
    assert [line[-8:] for line in log.messages] == ["0.375000"] * 3 + ["0.875000"] * 3
    assert log.messages[1] == "Iter[0] Batch[2] Train-accuracy=0.375000"


def test_a_second_run_does_not_see_the_first_runs_window(log):
    metric, callback = metrix.create(["accuracy"]), log_train_metric(1, auto_reset=True)
    for pred in (1, 0):
        metric.update([1], [pred])
        callback(BatchEndParam(0, 0, metric))
    assert [line[-8:] for line in log.messages] == ["1.000000", "0.000000"]


def test_validation_lines_are_global(clock, log):
    metric = metrix.Accuracy()
    run([], metric, [4], clock)
    metric.reset_local()
    run([], metric, [1], clock)
    LogValidationMetricsCallback()(BatchEndParam(2, 1, metric))
    LogValidationMetricsCallback()(BatchEndParam(2, 1, None))
    assert log.messages == ["Epoch[2] Validation-accuracy=0.625000"]


@pytest.mark.parametrize(
    ("name", "value", "entries"),
    [
        ("f1", np.array([0.5, math.nan]), ["f1/0=0.500000", "f1/1=nan"]),
        ("counts", np.array([[3]]), ["counts/0/0=3.000000"]),
        ("counts", np.zeros((11, 11)), ["counts=<array of shape (11, 11)>"]),
        ("100%s\tx\nEpoch[9] é", 1, [r"100%s\tx\nEpoch[9] é=1.000000"]),
    ],
)
def test_arrays_and_odd_names(log, name, value, entries):
    log_train_metric(1)(BatchEndParam(0, 0, Constant(name, value)))
    assert log.messages == [f"Iter[0] Batch[0] Train-{entry}" for entry in entries]


def test_setting_the_level_is_enough_to_see_lines(log, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        patch.setattr(logging.getLogger("metrix"), "handlers", [])
        log_train_metric(1)(BatchEndParam(0, 0, Constant("x", 1)))
    assert "Train-x=1.000000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Speedometer(0), "batch_size must be at least 1"),
        (lambda: Speedometer(4, 0), "frequent must be at least 1"),
        (lambda: log_train_metric(0), "period must be at least 1"),
        (lambda: ProgressBar(0), "total must be at least 1"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_progress_bar_shows_the_epochs_values_twice_a_second(clock, capsys, watched):
    run([ProgressBar(10, length=5)], watched, range(10), clock, seconds=0.125)
    drawn = capsys.readouterr().err
    assert watched.events.count("read") == 3
    assert "Epoch[0]  50%|" in drawn
    last = drawn.split("\r")[-1]
    assert last.startswith("Epoch[0] 100%|")
    assert len(last.split("|")[1]) == 5
    assert last.rstrip(" \n").endswith("accuracy=0.5")
    assert last.endswith("\n")


def test_progress_bar_starts_anew_and_outlasts_a_wrong_total(clock, capsys):
    bar = ProgressBar(3)
    for epoch, count in enumerate([2, 5]):
        run([bar], metrix.Accuracy(), range(count), clock, epoch)
    finished = [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n")[:-1]]
    assert [line[:13] for line in finished] == ["Epoch[0]  67%", "Epoch[1] 100%"]


def test_progress_bar_is_silent_on_other_processes(clock, capsys, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    run([ProgressBar(2)], None, range(2), clock)
    assert capsys.readouterr().err == ""


def test_progress_bar_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match=r'pip install ".\[progress\]"'):
        ProgressBar(2)
