"""After an exception at any line, a metric holds each batch once or not at all."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metrix
from metrix._engine import programs

pytestmark = pytest.mark.usefixtures("quick_compiles", "xla_route")

SOURCE = str(Path(metrix.__file__).parent)


@contextlib.contextmanager
def at_line(number, action):
    """Call `action` before the line of this number, counted as metrix runs them."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            action()
        return trace

    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


def after_each_interrupt(operation, stride=1):
    """Yields after `operation` has been interrupted at one line, for each line in turn."""
    for number in itertools.count(0, stride):
        with at_line(number, interrupt) as reached, contextlib.suppress(KeyboardInterrupt):
            operation()
        if not reached:
            assert number > 5
            return
        yield


class InNumpy(metrix.EvalMetric):
    def update(self, labels, preds):
        self.sum_metric += np.sum(preds)
        self.num_inst += len(preds)


BATCHES = {
    "buffered": np.ones(3000, "f4"),
    "in parts": np.ones(50_001, "f4"),
    "on the device": jnp.ones(20_000),
    "listed": [np.ones(3000, "f4"), jnp.ones(20_000)],
}


@pytest.mark.parametrize("kind", BATCHES)
def test_an_interrupted_update_counts_for_all_members_or_none(kind):
    metric, batch = metrix.create(["sum", metrix.Sum(name="again")]), BATCHES[kind]
    size = sum(map(len, batch)) if isinstance(batch, list) else len(batch)
    for length in (50_002, 50_003):  # Later sizes are cut into parts.
        metric.update(None, np.ones(length, "f4"))
    metric.update(None, batch)
    before = metric.get_global()[1][0]
    for _ in after_each_interrupt(lambda: metric.update(None, batch)):
        first, second = metric.get_global()[1]
        assert first == second
        assert first - before in (0, size)
        before = first


# An exception on the very line that leaves a `with` block leaves its file open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("operation", ["get", "get_global", "reset_local", "save"])
def test_an_interrupted_read_or_new_window_loses_nothing(operation, tmp_path):
    metric = metrix.create(["sum", InNumpy("mean")])
    calls = {"save": lambda: metrix.save(metric, tmp_path / "m")}

    def feed():
        metric.update(None, np.ones(100))
        metric.update(None, BATCHES["on the device"])

    feed()
    metric.reset_local()
    feed()
    interrupts = after_each_interrupt(calls.get(operation) or getattr(metric, operation), stride=3)
    for fed, _ in enumerate(interrupts, start=2):
        assert metric.get_global()[1] == [fed * 20_100, 1]
        assert metric.get_metric("mean").global_num_inst == fed * 20_100
        feed()


def test_the_first_read_of_buffered_rows_counts_them_once():
    made = []

    def first_read():
        tracer = sys.gettrace()
        sys.settrace(None)
        made.append(metrix.Sum())
        made[-1].update(None, np.ones(100))
        sys.settrace(tracer)
        made[-1].get()

    first_read()
    for _ in after_each_interrupt(first_read):
        assert made[-1].get() == ("sum", 100)


def test_a_metric_in_numpy_never_holds_half_a_batch():
    class Interrupted(InNumpy):
        def update(self, labels, preds):
            self.sum_metric += np.sum(preds)
            raise KeyboardInterrupt

    metric = Interrupted("mean")
    with pytest.raises(KeyboardInterrupt):
        metric.update(None, np.ones(3))
    assert (metric.sum_metric, metric.num_inst) == (0, 0)


def test_a_handler_may_read_in_the_middle_of_an_update():
    metric, batch = metrix.Sum(), BATCHES["buffered"]
    metric.update(None, batch)
    for number in range(80):
        seen = []
        with at_line(number, lambda seen=seen: seen.append(metric.get()[1])):
            metric.update(None, batch)
        assert set(seen) <= {(number + 1) * 3000, (number + 2) * 3000}
    assert metric.get()[1] == 81 * 3000


def test_real_signals_leave_a_metric_that_can_be_saved(tmp_path):
    metric, batch = metrix.Accuracy(), (jnp.zeros(256, int), jnp.ones((256, 1000)))
    metric.update(*batch)
    metric.reset_local()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(40):
            metric.reset()
            finished = 0
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt / 5000)
                while True:
                    metric.update(*batch)
                    finished += 1
                    if finished % 7 == 0:
                        metric.reset_local()
            metrix.save(metric, tmp_path / "m")
            rows = metrix.load(tmp_path / "m").global_num_inst
            assert rows in (256 * finished, 256 * (finished + 1))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_large_state_is_copied_once_for_many_batches(rng, monkeypatch):
    merges, real = [], programs.merge_summaries
    monkeypatch.setattr(programs, "merge_summaries", lambda *key: merges.append(1) or real(*key))
    metric, wanted = metrix.ConfusionMatrix(num_classes=300), np.zeros((300, 300), int)
    for step in range(150):
        labels = rng.integers(300, size=40 if step % 50 else 30)
        metric.update(jnp.asarray(labels), jnp.eye(300)[labels // 2])
        np.add.at(wanted, (labels, labels // 2), 1)
        if step == 100:
            metric.reset_local()
    np.testing.assert_array_equal(metric.get_global()[1], wanted)
    assert metric.get()[1].sum() == 49 * 40
    assert 0 < len(merges) < 10


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_jaxs_debugging_modes_give_the_value(place):
    values = place(np.arange(20_000, dtype="f4"))
    opposites = place(np.float32([np.inf, -np.inf] * 10_000))
    highest, total = metrix.Max(), metrix.Sum()
    with jax.debug_infs(True), jax.debug_nans(True):
        highest.update(None, values)
        highest.reset_local()
        total.update(None, opposites)
        assert highest.get_global()[1] == 19_999
        assert np.isnan(total.get()[1])
    with jax.transfer_guard("disallow"):
        metric = metrix.create(["mean", "min"])
        metric.update(None, values)
        metric.reset_local()
        assert metric.get_global()[1] == [9_999.5, 0]


def test_without_jit():
    metric = metrix.create(["mean", metrix.Quantile(resolution=0)])
    with jax.disable_jit():
        for values in ([1.0, 8.0], [2.0, 64.0]):
            metric.update(None, jnp.array(values), weight=np.array([3, 1]))
            metric.reset_local()
        assert metric.get_global()[1] == [81 / 8, 2]
