import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metrix

COUNT = 3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script, folder = Path(__file__).with_name("host_process.py"), tmp_path_factory.mktemp("hosts")
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, (script, port, index, COUNT, folder))],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(COUNT)
    ]
    try:
        return [(*process.communicate(timeout=300), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def found(run):
    lines = [[line for line in out.splitlines() if line.startswith("{")] for out, _, _ in run]
    assert all(lines), "\n".join(errors[-3000:] for _, errors, _ in run)
    return [json.loads(each[0]) for each in lines]


def test_every_process_reads_the_whole(found):
    whole = [[21, 11, 10.5], [2**31 + 22, 2**30, pytest.approx((2**31 + 22) / 6)]]
    for each in found:
        assert each["own rows"] == each["again"] == each["of a synced one"] == whole
        assert each["and more rows"][0] == [24, 11, 4.8]
        assert each["and more rows"][1][0] == 2**31 + 25


def test_kept_rows_are_gathered_once(found):
    assert [each["kept rows"] for each in found] == [[1, 15]] * COUNT
    assert [each["kept rows of global arrays"] for each in found] == [[2, 2]] * COUNT


def test_a_cluster_may_span_processes(found):
    alone, rows = metrix.Bootstrap("mean"), np.arange(20.0)[:, None] + np.arange(COUNT)
    alone.update(None, rows, cluster=np.arange(20).astype(str))
    assert [each["clusters"] for each in found] == [pytest.approx(alone.interval())] * COUNT


def test_rows_that_all_processes_hold_count_once(found):
    for each in found:
        assert each["global arrays"] == each["loaded"] == [300, 312]
        assert each["all_reduce"] == [36, 36]


def test_what_would_be_a_wrong_sum_is_an_error_everywhere(found):
    for each in found:
        assert "another metric" in each["different"]
        assert "mixes rows" in each["mixed"]
        assert "disagree" in each["out of step"]


def test_sync_never_returns_without_a_process_that_died(run):
    for out, _, code in run[:-1]:
        assert code != 0
        assert "sync returned" not in out


def test_a_reduction_within_each_process_is_not_taken_for_everyones(found):
    for each in found:
        assert each["over vmap"] == [8 * (1 + 2 + 3)] * 2


def test_torch_distributed(tmp_path):
    command = [sys.executable, Path(__file__).with_name("torch_process.py")]
    processes = [
        subprocess.Popen([*command, rank, tmp_path], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for rank, each in enumerate(json.loads(output.splitlines()[-1]) for output in outputs):
        assert (each["values"], each["rows"]) == ([0.5, 0.5], [8, 8])
        assert "init_process_group" in each["unconnected"]
        assert each["sums"] == [4, 8]
        assert "that this process belongs to" in each["other group"]
        assert each["noting"] == [0.5, [rank]]
        assert "also keeps ['seen']" in each["class state"]
