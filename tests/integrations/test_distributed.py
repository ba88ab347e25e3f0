"""Lightning and `Trainer` in two real processes, which are started once for all cases."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import metrix


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("distributed_process.py")
    subprocess.run([sys.executable, script, folder], check=True, timeout=600)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "found.json").read_text())


def test_windows_epochs_and_a_resumed_epoch(found):
    def logged(scope, steps):
        rows = [10 * step + rank for step in steps for rank in (0, 1, 1)]
        values = {f"{scope}/mean": np.mean(rows), f"{scope}/sum": np.sum(rows)}
        return [[name, pytest.approx(x)] for name, x in values.items() if name != "val/sum"]

    expected = []
    for steps in (range(4), range(4, 8)):
        expected += logged("window", steps[:2]) + logged("window", steps[2:])
        expected += logged("val", [steps.stop]) + logged("train", steps)
    assert found["resumed"] == [expected, expected[2:]]


def test_the_row_that_the_sampler_repeats_counts_once(found):
    sums = [11111] * 6 + [1111, 1]
    assert found["repeats"] == {f"val/sum/dataloader_idx_{i}": x for i, x in enumerate(sums)}


@pytest.mark.parametrize("case", ["test", "tensor parallel", "one device"])
def test_only_ranks_with_rows_of_their_own_are_merged(found, case):
    assert found[case] == [{"test/sum": 11111}]


def test_a_dtensor_is_refused_with_a_remedy(found):
    assert "full_tensor()" in found["DTensor"]


@pytest.mark.parametrize(("name", "rows"), [("both", 3), ("first", 1)])
def test_a_checkpoint_after_an_exception_has_the_rows_of_the_ranks_that_stopped(folder, name, rows):
    stored = torch.load(folder / f"{name}.ckpt")["callbacks"]["LogMetrics"]
    metric = metrix.create([metrix.Mean(), metrix.Sum()])
    metric.load_state_dict({key: tensor.numpy() for key, tensor in stored.items()})
    assert metric["mean"].num_inst == rows


def test_trainer_scores_neither_its_padding_nor_its_repeats(found):
    assert found["Trainer"] == [[1, 2 + 6 + 3]] * 2
