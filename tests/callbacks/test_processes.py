"""`fit` in real processes. Run as a script, this file forks into two."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import metrix
from metrix import callbacks

# Each process's value is its rank. Under a bare launcher, they are not connected.
STAGES = {"torchrun": 0, "torch.distributed": 0.5, "jax.distributed": 0.5}


def main(port, folder):
    import jax.extend
    import torch.distributed

    child = os.fork()  # The imports take most of the time, and this way they happen once.
    rank = int(child == 0)
    signal.alarm(120)  # If one process fails, the other must not wait for it for ever.
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    sys.stdout = sys.stderr = Path(folder, f"output{rank}").open("w", 1, "utf-8")  # noqa: SIM115
    logging.basicConfig(level=logging.INFO)
    writer = callbacks.JSONLinesWriter(f"{folder}/log.jsonl")  # No process group exists yet.
    every = [writer, callbacks.LogTo(print), callbacks.ProgressBar(1)]

    def train(stage):
        metric = metrix.CustomMetric(lambda labels, preds: preds.sum(), name=stage)
        history = callbacks.fit(tuple, [([0], [rank])], metric, callbacks=every)
        assert history == [{"train": {stage: STAGES[stage] or rank}}]

    train("torchrun")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    train("torch.distributed")
    rows = [(None, [1.0])]
    assert callbacks.fit(tuple, rows * rank, "sum") == [{"train": {"sum": 1}}]
    own, _ = torch.distributed.new_subgroups(1)
    assert callbacks.fit(tuple, rows, "sum", process_group=own) == [{"train": {"sum": 1}}]
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    jax.extend.backend.clear_backends()
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    train("jax.distributed")
    jax.distributed.shutdown()
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]) if child else 0)


def test_the_first_process_writes_the_values_of_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = socket.if_indextoname(1)
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, __file__, str(port), tmp_path], env=env, timeout=300)
    first, second = ((tmp_path / f"output{rank}").read_text("utf-8") for rank in (0, 1))
    assert done.returncode == 0, first + second
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["values"] for line in lines] == [dict([x]) for x in STAGES.items()]
    for stage, value in STAGES.items():
        assert f"Train-{stage}={value:f}" in first
        assert f"'train/{stage}': {value}" in first
    assert not any(sign in second for sign in ("Epoch[", "train/"))


if __name__ == "__main__":
    main(*sys.argv[1:])
