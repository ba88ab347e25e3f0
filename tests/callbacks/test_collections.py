import json

import pytest

import metrix
from metrix.callbacks import BatchEndParam, BestSoFar, JSONLinesWriter, LogTo, Speedometer, fit

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_all_loggers_see_one_window_with_class_names_and_derived_values(log, tmp_path):
    metrics = metrix.Collection(
        recall=metrix.Recall(class_names=["cat", "dog"], average=None),
        loss=metrix.Mean(),
        twice=metrix.derived(lambda loss: 2 * loss, higher_is_better=False),
    )
    batches = [{"labels": ["cat", "dog"], "preds": ["cat", "cat"], "loss": x} for x in (1.0, 3.0)]
    calls, writer = [], JSONLinesWriter(tmp_path / "log.jsonl", 1)
    best = BestSoFar("twice", split="train")
    callbacks = [Speedometer(2, 1), LogTo(lambda *call: calls.append(call), 1), writer, best]
    fit(dict, batches, metrics, callbacks=callbacks)

    values = {"recall/cat": 1, "recall/dog": 0, "loss": 2, "twice": 4}
    assert log.messages[0].split("\t")[2:] == [f"{name}={x:f}" for name, x in values.items()]
    assert calls[1] == ({f"window/{name}": x for name, x in values.items()}, 2)
    line = json.loads(writer.path.read_text().splitlines()[1])
    assert line["values"] == {"recall": [1, 0], "loss": 2, "twice": 4}
    assert best.value == 4


def test_quantiles_are_named_as_in_result(log):
    fit(tuple, [(None, [1.0])], metrix.Quantile(q=[0.5, 0.9], name="q"))
    assert log.messages[1] == "Epoch[0] Train-q/0.9=1.000000"


def test_tokens_must_name_a_value():
    with pytest.raises(ValueError, match="tokens must name one"):
        Speedometer(4, tokens="words")(BatchEndParam(0, 0, metrix.Accuracy()))


@pytest.mark.parametrize(("tokens", "speeds"), [(16, [32, 32]), ("real", [2.5, 4.5])])
def test_tokens_per_second(clock, log, tokens, speeds):
    def step(count):
        clock.now += 1
        return {"labels": [0, 1], "preds": [0, 0], "real": count}

    metrics = metrix.Collection(hits=metrix.Accuracy(), real=metrix.Sum())
    fit(step, [1, 2, 3, 4, 5], metrics, callbacks=Speedometer(4, 2, tokens=tokens))
    assert [line.split("\t")[1:4] for line in log.messages[:2]] == [
        ["Speed: 2.00 samples/sec", f"{speed:.2f} tokens/sec", "hits=0.500000"] for speed in speeds
    ]
