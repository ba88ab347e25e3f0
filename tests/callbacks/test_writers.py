import json
import math
import posixpath
import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer

import metrix
from metrix.callbacks import BatchEndParam, JSONLinesWriter, LogTo, Speedometer, _writers, fit

FIXTURE = Path(__file__).parents[1] / "fixtures" / "training_log_v1.jsonl"
TRAINING = [([0, 1], [0, 1]), ([1, 1], [1, 0]), ([0], [1])]
VALIDATION = [([1, 1, 1, 1], [1, 0, 0, 0])]


class Constant(metrix.EvalMetric):
    def __init__(self, name, value):
        super().__init__(name)
        self.value = value

    def update(self, labels, preds):
        self.num_inst += len(labels)

    def get(self):
        return self.name, self.value


def train(*callbacks, metric="accuracy", epochs=1):
    validation = {"eval_step": tuple, "eval_batches": VALIDATION}
    return fit(tuple, TRAINING, metric, epochs=epochs, callbacks=callbacks, **validation)


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_the_stored_format(tmp_path, monkeypatch):
    monkeypatch.setattr(_writers, "time", types.SimpleNamespace(time=lambda: 1.7e9))
    path = tmp_path / "new folder" / "log.jsonl"
    metric = ["accuracy", Constant('by "class"\n', np.array([1, math.nan]))]
    train(Speedometer(2, 2), JSONLinesWriter(path, 2), metric=metric)
    assert path.read_text() == FIXTURE.read_text()


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (math.nan, None),
        (math.inf, None),
        (np.float32(0.5), 0.5),
        (np.array([[2**60 + 1, 0]]), [[2**60 + 1, 0]]),
    ],
)
def test_any_value_is_strict_json_and_on_disk_at_once(tmp_path, value, stored):
    writer = JSONLinesWriter(tmp_path / "log.jsonl", 1)
    writer(BatchEndParam(np.int64(0), np.int64(0), Constant("x", value)))
    assert [record["values"] for record in records(writer.path)] == [{"x": stored}]


@pytest.mark.parametrize("before", ['{"old": 1}\n', '{"old": 1}\n{"version": 1, "ti'])
def test_a_resumed_run_appends_whole_lines(tmp_path, before):
    path = tmp_path / "log.jsonl"
    path.write_text(before)
    train(JSONLinesWriter(path))
    lines = path.read_text().splitlines()
    assert lines[:-2] == before.splitlines()
    assert [json.loads(line)["scope"] for line in lines[-2:]] == ["train", "validation"]


def test_steps_count_on_through_epochs():
    calls = []
    train(LogTo(lambda *call: calls.append(call), 2, auto_reset=True), epochs=2)
    assert calls == [
        ({name: value}, step)
        for step in (3, 6)
        for name, value in [
            ("window/accuracy", 0.6),
            ("train/accuracy", 0.6),
            ("validation/accuracy", 0.25),
        ]
    ]


def test_a_resumed_run_continues_its_steps():
    calls = []
    callback = LogTo(lambda *call: calls.append(call), 10, initial_step=200)
    for nbatch in range(37, 41):
        callback(BatchEndParam(2, nbatch, Constant("f1", np.array([1, 0]))))
    assert calls == [({"window/f1/0": 1.0, "window/f1/1": 0.0}, 241)]


def test_tensorboard_reads_back_what_was_sent(tmp_path):
    writer = Writer(str(tmp_path))
    board = LogTo(lambda values, step: [writer.add_scalar(*x, step) for x in values.items()], 1)
    train(board, epochs=2)
    writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()

    def points(tag):
        return [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors(tag)]

    assert points("validation/accuracy") == [(3, 0.25), (6, 0.25)]
    np.testing.assert_allclose(points("window/accuracy")[:3], [(1, 1), (2, 0.75), (3, 0.6)])


def test_other_processes_write_nothing_but_close_their_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    metric, calls = metrix.Accuracy(), []
    writer = JSONLinesWriter(tmp_path / "logs" / "log.jsonl", 2, auto_reset=True)
    fit(tuple, TRAINING, metric, callbacks=[writer, LogTo(lambda *call: calls.append(call), 1)])
    assert (calls, list(tmp_path.iterdir())) == ([], [])
    assert (metric.num_inst, metric.global_num_inst) == (0, 5)


def test_logged_names_are_distinct_and_keep_mlflows_rules():
    names = ["a(b)", "a[b]", "a_b", "p@5", "//x/../.", "%", "x" * 300, "é: top-1.5/cat"]
    constants = [Constant(name, value) for value, name in enumerate(names)]
    calls = []
    metric = metrix.create([metrix.np(lambda labels, preds: 9), *constants])
    fit(tuple, TRAINING, metric, callbacks=LogTo(lambda values, _: calls.append(values)))
    (logged,) = calls
    assert sorted(logged.values()) == [*range(8), 9]
    for name in logged:
        assert re.fullmatch(r"[/\w.\- :]{1,250}", name)
        assert posixpath.normpath(name) == name
    kept = {"train/custom_lambda": 9, "train/a_b": 2, "train/é: top-1.5/cat": 7}
    assert kept.items() <= logged.items()


@pytest.mark.parametrize("order", [1, -1])
def test_names_that_differ_only_in_refused_characters_are_spelled_out(order):
    rows, calls = (["<=50K", ">50K", "C++", "C"], ["<=50K", "C", "C", "C"]), []
    metric = metrix.Recall(class_names=rows[0][::order], average=None, name="r")
    fit(tuple, [rows], metric, callbacks=LogTo(lambda values, _: calls.append(values)))
    assert calls[0] == {
        "train/r/less-than_sign_equals_sign_50K": 1,
        "train/r/greater-than_sign_50K": 0,
        "train/r/C_plus_sign_plus_sign": 0,
        "train/r/C": 1,
    }


@pytest.mark.parametrize(
    ("names", "values", "message"),
    [
        (["a/0", "a"], [1, np.ones(2)], "two values are named 'a/0'"),
        (["a/", "a/_"], [1, 2], "both"),
    ],
)
def test_names_that_cannot_be_told_apart_are_refused(names, values, message):
    with pytest.raises(ValueError, match=message):
        train(LogTo(print), metric=list(map(Constant, names, values)))


def test_wandbs_log_reaches_the_run_that_is_started_later(monkeypatch):
    wandb = types.SimpleNamespace(log=lambda *_: pytest.fail("call wandb.init() first"))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    callback, calls = LogTo(wandb.log), []
    wandb.log = lambda data, step: calls.append((data, step))  # As wandb.init() does.
    fit(tuple, TRAINING, "accuracy", callbacks=callback)
    assert calls == [({"train/accuracy": 0.6}, 3)]


def test_bad_arguments(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        JSONLinesWriter(tmp_path)
    with pytest.raises(TypeError, match=r"function\(values, step\)"):
        LogTo("wandb")
