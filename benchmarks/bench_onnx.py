"""ResNet-18 through metrix and through onnxruntime's `quantize_static`.

A job goes from the FP32 file to a saved INT8 file, in a process of its own so that its peak memory
can be read. `quantize_static`'s histogram calibrators need about 8 GB.

Where metrix narrows weights to 7 bits, because the processor's kernels would overflow, the peer is
given `reduce_range` too. One row shows it without.
"""

import functools
import importlib
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnxruntime

from benchmarks.harness import print_table, race
from benchmarks.onnx_resnet import read_pictures, write_pictures, write_resnet18

PICTURES, HELD_OUT, TIMED_BATCH = 256, 128, 8


class Job(NamedTuple):
    tool: str
    method: str
    pictures: int = PICTURES
    activations: str = "QUInt8"
    per_channel: bool = True
    form: str = "QDQ"
    reduce_range: bool = False

    def __str__(self) -> str:
        if self.tool == "metrix":
            return f"metrix, {self.method}"
        scales = "per channel" if self.per_channel else "per tensor"
        setting = (
            f"{self.form}, {self.activations}, {scales}" + ", reduce_range" * self.reduce_range
        )
        return f"quantize_static, {self.method}, {setting}"

    def file(self, folder: Path) -> Path:
        return folder / ("-".join(map(str, self)) + ".onnx")


CALIBRATIONS = [
    Job("peer", "MinMax"),
    Job("metrix", "minmax"),
    Job("peer", "Percentile"),
    Job("metrix", "percentile"),
    Job("peer", "Entropy"),
    Job("metrix", "entropy"),
    Job("metrix", "mse"),
    Job("metrix", "percentile", 10 * PICTURES),
]
# Ranges don't change a file's speed, so these get one batch.
SETTINGS = [
    Job("peer", "MinMax", 32, "QInt8", per_channel=False),
    Job("peer", "MinMax", 32, per_channel=False),
    Job("peer", "MinMax", 32, per_channel=False, form="QOperator"),
    Job("peer", "MinMax", 32, form="QOperator"),
]


def for_this_processor(jobs: list[Job]) -> list[Job]:
    from metrix._models.onnx.saturation import kernels_saturate

    return [job._replace(reduce_range=kernels_saturate()) for job in jobs]


def with_metrix(job: Job, folder: Path) -> None:
    from metrix import quant

    model = folder / "fp32.onnx"
    stats = quant.collect_statistics(model, read_pictures(folder / "calibration", job.pictures))
    quant.quantize_model(model, stats, method=job.method).save(job.file(folder))


def with_peer(job: Job, folder: Path) -> None:
    from onnxruntime import quantization as peer

    feeds = ({"image": batch} for batch in read_pictures(folder / "calibration", job.pictures))
    peer.quant_pre_process(folder / "fp32.onnx", folder / "ready.onnx", skip_symbolic_shape=True)
    peer.quantize_static(
        folder / "ready.onnx",
        job.file(folder),
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=peer.QuantFormat[job.form],
        per_channel=job.per_channel,
        reduce_range=job.reduce_range,
        activation_type=peer.QuantType[job.activations],
        calibrate_method=peer.CalibrationMethod[job.method],
    )


def run_here(job: Job, folder: Path) -> tuple[float, float, float]:
    work = with_metrix if job.tool == "metrix" else with_peer
    importlib.import_module("metrix" if job.tool == "metrix" else "onnxruntime.quantization")
    start, cpu_start = time.perf_counter(), time.process_time()
    work(job, folder)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    # getrusage would count the parent's peak too. Only Linux has this file.
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return seconds, cpu_seconds, int(peak[1]) * 1024 / 1e9 if peak else np.nan


def run(job: Job, folder: Path) -> tuple[float, float, float]:
    """The job's seconds and CPU seconds, less imports, and its peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_here, job, folder).result()


def held_out_logits(path: Path, folder: Path) -> np.ndarray:
    session = onnxruntime.InferenceSession(path)
    batches = read_pictures(folder / "held_out", HELD_OUT)
    return np.concatenate([session.run(None, {"image": x})[0] for x in batches], dtype=np.float64)


def fidelity(reference: np.ndarray, logits: np.ndarray) -> list[str]:
    decibels = 10 * np.log10(np.sum(reference**2) / np.sum((logits - reference) ** 2))
    return [f"{decibels:.1f}", f"{np.mean(reference.argmax(1) == logits.argmax(1)):.1%}"]


def print_calibrations(folder: Path) -> None:
    reference, rows = held_out_logits(folder / "fp32.onnx", folder), []
    for job in dict.fromkeys([CALIBRATIONS[0], *for_this_processor(CALIBRATIONS)]):
        seconds, cpu_seconds, peak = run(job, folder)
        quality = fidelity(reference, held_out_logits(job.file(folder), folder))
        costs = f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{peak:.2f}"
        rows.append([job, job.pictures, *costs, *quality])
    header = ["Job", "Pictures", "Seconds", "CPU seconds", "Peak GB", "SNR, dB", "Same top-1"]
    print_table("ResNet-18: calibrate, quantize and save", header, rows)


def print_speeds(folder: Path) -> None:
    jobs = for_this_processor([Job("metrix", "percentile"), Job("peer", "MinMax"), *SETTINGS])
    files = {"FP32": folder / "fp32.onnx"} | {str(job): job.file(folder) for job in jobs}
    feeds = {"image": next(read_pictures(folder / "held_out", TIMED_BATCH, TIMED_BATCH))}
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in files.items()}
    runs = {name: functools.partial(each.run, None, feeds) for name, each in sessions.items()}
    timings = race(runs, rounds=7)
    rows = [
        [name, f"{TIMED_BATCH / seconds:.0f}", f"{timings['FP32'].seconds / seconds:.2f}"]
        for name, (seconds, _) in timings.items()
    ]
    title = f"ResNet-18 in onnxruntime, batch {TIMED_BATCH}"
    print_table(title, ["File", "Pictures/s", "Times FP32"], rows)


def prepare(folder: Path) -> None:
    write_resnet18(folder / "fp32.onnx")
    write_pictures(folder / "calibration", 10 * PICTURES, seed=0)
    write_pictures(folder / "held_out", HELD_OUT, seed=1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        print_calibrations(folder)
        for job in for_this_processor(SETTINGS):
            run(job, folder)
        print_speeds(folder)


if __name__ == "__main__":
    main()
