import json
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

import metrix
from metrix.integrations.lightning import LogMetrics

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_two_processes_and_a_resumed_epoch(tmp_path):
    def logged(scope, steps):
        rows = [10 * step + rank for step in steps for rank in (0, 1, 1)]
        found = {f"{scope}/mean": np.mean(rows), f"{scope}/sum": np.sum(rows)}
        return [[name, pytest.approx(x)] for name, x in found.items() if name != "val/sum"]

    script = Path(__file__).with_name("lightning_process.py")
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=600)
    whole, resumed = json.loads((tmp_path / "0.json").read_text())
    expected = []
    for steps in (range(4), range(4, 8)):
        expected += logged("window", steps[:2]) + logged("window", steps[2:])
        expected += logged("val", [steps.stop]) + logged("train", steps)
    assert whole == expected
    assert resumed == expected[2:]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_each_test_run_starts_anew():
    class Model(lightning.LightningModule):
        def test_step(self, batch):
            metric.update(*batch)

    metric = metrix.Accuracy()
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=LogMetrics(test=metric), **quiet)
    for preds, value in [([1, 0], 0.5), ([1, 1], 1.0)]:
        batches = iter([torch.tensor([[1, 1], preds])])
        assert trainer.test(Model(), batches, verbose=False) == [{"test/accuracy": value}]


def test_what_cannot_work_is_refused():
    metric = metrix.Accuracy()
    with pytest.raises(ValueError, match=r"metric\.clone\(\)"):
        LogMetrics(train=metrix.create([metric, "f1"]), val=metric)
    with pytest.raises(TypeError, match="val must be the metric that the step updates"):
        LogMetrics(val="accuracy")
