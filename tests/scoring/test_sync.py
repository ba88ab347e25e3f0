import json
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.scoring import sync_process


@pytest.mark.parametrize("kind", ["jax", "torch"])
def test_two_processes_give_the_result_of_one(kind, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        where = probe.getsockname()[1] if kind == "jax" else tmp_path / "rendezvous"
    command = [sys.executable, sync_process.__file__, kind]
    processes = [
        subprocess.Popen([*command, rank, str(where)], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        first, second = (
            json.loads(x.communicate(timeout=200)[0].splitlines()[-1]) for x in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert first[2:] == second[2:]
    metrics, count, *reports = sync_process.results(np.split(np.arange(60), 6), sync=False)
    for each in (first, second):
        assert each[:2] == [pytest.approx(metrics), count]
    assert "no examples to score in process 0" in first[-1]
    for found, wanted in zip(map(json.loads, first[2:4]), map(json.loads, reports), strict=True):
        for name, difference in wanted["metrics"].items():
            own = found["metrics"][name]
            assert own["lost"] == difference["lost"]
            for field in ("baseline", "candidate", "interval"):
                assert own[field] == pytest.approx(difference[field], 1e-5)
        for name in ("num_examples", "agreement", "kl_divergence", "kl_p99", "snr_db", "flips"):
            assert found[name] == pytest.approx(wanted[name])
        places = [x["index"] + 20 * x["process"] for x in found["worst"]]
        assert places == [x["index"] for x in wanted["worst"]]
    assert found["intervals"]["kl_divergence"] == pytest.approx(
        wanted["intervals"]["kl_divergence"]
    )
