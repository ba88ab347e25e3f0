"""What updates cost the host: beside a Python thread, over several devices, and in long streams.

The devices are CPU devices, all on this machine's cores.
"""

import gc
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import metrix
from benchmarks.harness import print_table
from benchmarks.streams import make_batches, on_device

# It keeps a core busy from another process, so that it shares the hardware but not the GIL.
NEIGHBOUR = "import numpy as np\nx = np.ones(2**25, 'f4')\nprint(flush=True)\nwhile True: x.max()"


def python_speed(seconds=0.5):
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        count += sum(range(200)) > 0
    return count


def beside_a_python_thread():
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:2])  # JAX's threads start from this one, and inherit it.
    metric, batches = metrix.TopKAccuracy(5), on_device(make_batches((512, 50257))[:2])
    metric.update(*batches[0])
    metric.get()

    def update_until(done):
        os.sched_setaffinity(0, cores[1:2])
        while not done.is_set():
            for batch in batches:
                metric.update(*batch)
            metric.get()

    shares = []
    for _ in range(7):
        os.sched_setaffinity(0, cores[1:2])
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as other:
            os.sched_setaffinity(0, cores[:1])
            other.stdout.readline()
            beside_process = python_speed()
            other.kill()
        alone, done = python_speed(), threading.Event()
        thread = threading.Thread(target=update_until, args=[done])
        thread.start()
        shares.append((python_speed() / alone, beside_process / alone))
        done.set()
        thread.join()
    rows = zip(
        ("top-5 updates at (512, 50257)", "np.max in another process"),
        zip(*shares, strict=True),
        strict=True,
    )
    rows = [[name, f"{statistics.median(each):.0%}"] for name, each in rows]
    print_table("A Python thread's speed", ["On the other core", "Share kept"], rows)


def host_time_by_device_count():
    jax.config.update("jax_num_cpu_devices", 8)
    labels, scores = make_batches((4096, 1000))[0]
    counts = [count for count in (1, 2, 4, 8) if count <= jax.device_count()]
    metric, times = metrix.TopKAccuracy(5), {count: ([], []) for count in counts}
    meshes = {count: Mesh(np.array(jax.devices()[:count]), "rows") for count in counts}
    placed = {
        count: jax.device_put((labels, scores), NamedSharding(mesh, PartitionSpec("rows")))
        for count, mesh in meshes.items()
    }
    for turn in range(16):
        for count, batch in placed.items():
            metric.reset()
            metric.update(*batch)
            metric.get()
            start = time.thread_time()
            for _ in range(8):
                metric.update(*batch)
            times[count][0].append((time.thread_time() - start) / 8)
            value = metric.get()[1]
            if turn < 3:
                start = time.thread_time()
                hits = sum(map(hits_in_shard, *(x.addressable_shards for x in batch)))
                times[count][1].append(time.thread_time() - start)
                np.testing.assert_allclose(value, hits / len(labels))
    rows = [
        [name, *(f"{statistics.median(times[count][place]) * 1e6:,.0f}" for count in counts)]
        for place, name in enumerate(("metrix", "NumPy over the shards"))
    ]
    title = "Top-5 at (4096, 1000), microseconds of the calling thread's time per update"
    print_table(title, ["Devices", *counts], rows)


def hits_in_shard(labels, scores):
    leaders = np.argpartition(np.asarray(scores.data), -5, axis=1)[:, -5:]
    return np.count_nonzero(leaders == np.asarray(labels.data)[:, None])


def long_streams():
    small, rows = make_batches((32, 10))[0], []
    for name, batch in (
        ("NumPy, (32, 10)", small),
        ("JAX, (16, 600)", on_device(make_batches((16, 600)))[0]),
    ):
        metric, row = metrix.TopKAccuracy(5), [name]
        for updates in (10_000, 100_000, 1_000_000):
            metric.reset()
            start = time.perf_counter()
            for _ in range(updates):
                metric.update(*batch)
            megabytes = resident_megabytes()
            assert metric.num_inst == updates * len(batch[0])
            row.append(f"{time.perf_counter() - start:.2f} s, {megabytes:.0f} MB")
        rows.append([row[0], *row[2:]])
    print_table(
        "Unread streams: time and resident memory", ["Updates", "100,000", "1,000,000"], rows
    )


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


PARTS = {
    "thread": beside_a_python_thread,
    "devices": host_time_by_device_count,
    "streams": long_streams,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        PARTS[sys.argv[1]]()
    else:  # Each sets up JAX its own way. The first and the last need Linux.
        for part in PARTS if sys.platform == "linux" else ["devices"]:
            subprocess.run([sys.executable, "-m", __spec__.name, part], check=True)
