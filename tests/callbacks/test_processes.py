"""Only the first of several real processes writes. Each of them runs this file as a script."""

import json
import logging
import os
import socket
import subprocess
import sys

import jax

import metrix
from metrix import callbacks

STAGES = ["torchrun", "torch.distributed", "jax.distributed"]


def main(rank, port, folder):
    import torch.distributed

    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    writer = callbacks.JSONLinesWriter(f"{folder}/log.jsonl")  # No process group exists yet.
    every = [writer, callbacks.LogTo(print), callbacks.ProgressBar(1)]

    def train(stage):
        metric = metrix.CustomMetric(lambda labels, preds: rank, name=stage)
        callbacks.fit(tuple, [([0], [0])], metric, callbacks=every)

    train("torchrun")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    train("torch.distributed")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    jax.extend.backend.clear_backends()
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    train("jax.distributed")


def test_only_the_first_process_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = socket.if_indextoname(1)
    shared = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback, "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, rank, str(port), tmp_path],
            env=os.environ | shared | {"RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], first + second
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["values"] for line in lines] == [{stage: 0} for stage in STAGES]
    for stage in STAGES:
        assert f"Train-{stage}=0" in first
        assert f"'train/{stage}'" in first
    assert not any(sign in second for sign in ("Epoch[", "train/"))


if __name__ == "__main__":
    import jax.extend

    main(int(sys.argv[1]), *sys.argv[2:])
