"""Two processes on loopback that run Lightning and `Trainer`, for test_distributed.py."""

import contextlib
import datetime
import json
import multiprocessing
import os
import sys
from pathlib import Path

import jax
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.tensor import DTensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import metrix
from metrix.integrations import lightning as adapter
from metrix.integrations.transformers import ComputeMetrics

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        self.found = []

    def log_metrics(self, metrics, step):
        self.found += [item for item in metrics.items() if item[0] != "epoch"]

    def log_hyperparams(self, params):
        pass


class Model(lightning.LightningModule):
    """At step s, process r sees r + 1 rows of the value 10 s + r. Some ranks fail at step 1."""

    def __init__(self, failing=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = metrix.create([metrix.Mean(), metrix.Sum()])
        self.held_out = metrix.Mean()
        self.failing = failing

    def configure_callbacks(self):
        return adapter.LogMetrics(train=self.seen, val=self.held_out)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        if self.global_step == 1 and self.global_rank in self.failing:
            raise ArithmeticError
        self.seen.update(None, self.rows())
        return self.weight**2

    def validation_step(self, batch):
        self.held_out.update(None, self.rows())

    def rows(self):
        return torch.full((self.global_rank + 1,), 10.0 * self.global_step + self.global_rank)


class Summing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.total = metrix.Sum()

    def configure_model(self):
        pass

    def configure_callbacks(self):
        return adapter.LogMetrics(val=self.total, test=self.total)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.all_gather(batch)  # This needs equally many batches, of equal shapes, in all ranks.
        self.total.update(None, batch)

    test_step = validation_step


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed([batch[::-1] for batch in super().__iter__()])


def two_ranks(strategy=None, **options):
    strategy = strategy or DDPStrategy(cluster_environment=LightningEnvironment())
    options = {"logger": False, "enable_checkpointing": "callbacks" in options} | options
    return lightning.Trainer(devices=2, strategy=strategy, **QUIET, **options)


def stopped_and_resumed(folder):
    found = []
    for checkpoint in (None, f"{folder}/step=3.ckpt"):
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3)
        trainer = two_ranks(logger=Recorder(), callbacks=saver, max_epochs=2, log_every_n_steps=2)
        trainer.fit(Model(), [0.0] * 4, [0.0], ckpt_path=checkpoint, weights_only=True)
        found.append(trainer.logger.found)
    return found


def powers_of_ten():
    """Each digit of a sum of these rows says how often one row was counted."""
    rows = 10.0 ** torch.arange(5)
    loaders = [DataLoader(rows, size) for size in (1, 2, 8, None)]
    loaders.append(DataLoader(rows, 8, sampler=DistributedSampler(rows, shuffle=True)))
    loaders.append(DataLoader(rows, batch_sampler=Backwards(range(5), 2, drop_last=False)))
    return [*loaders, DataLoader(rows, 2, drop_last=True), DataLoader(rows[:1])]


def regression(folder, streams):
    class OffByOne(torch.nn.Module):
        def forward(self, labels):
            return {"loss": labels.sum(), "preds": labels + 1}

    rows = [{"labels": torch.zeros(length)} for length in (2, 6, 3)]
    arguments = transformers.TrainingArguments(
        folder, per_device_eval_batch_size=1, batch_eval_metrics=streams, use_cpu=True
    )
    compute = ComputeMetrics(["mae", "sum"])
    values = transformers.Trainer(OffByOne(), arguments, compute_metrics=compute).evaluate(rows)
    return values["eval_mae"], values["eval_sum"]


def run(rank, folder):
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": "0"}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = {"resumed": stopped_and_resumed(folder)}
    found["repeats"] = two_ranks().validate(Summing(), powers_of_ten(), verbose=False)[0]
    found["test"] = two_ranks().test(Summing(), powers_of_ten()[2], verbose=False)
    split = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    found["tensor parallel"] = two_ranks(split).test(Summing(), powers_of_ten()[2], verbose=False)
    try:
        metrix.Sum().update(None, DTensor.from_local(torch.ones(2), split.device_mesh))
    except TypeError as error:
        found["DTensor"] = str(error)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    found["Trainer"] = [regression(folder, streams) for streams in (False, True)]
    if rank == 0:
        alone = lightning.Trainer(devices=1, logger=False, **QUIET)
        model = Summing()
        model.all_gather = lambda batch: None
        found["one device"] = alone.test(model, powers_of_ten()[2], verbose=False)
        Path(folder, "found.json").write_text(json.dumps(found))

    with contextlib.suppress(ArithmeticError):
        saver = OnExceptionCheckpoint(folder, "both")
        two_ranks(callbacks=saver, max_epochs=1).fit(Model(failing=(0, 1)), [0.0] * 2)
    # The other rank is left waiting, so once the file is written, this process ends both.
    adapter._GRACE = datetime.timedelta(seconds=0.1)
    trainer = two_ranks(callbacks=OnExceptionCheckpoint(folder, "first"), max_epochs=1)
    if rank == 0:
        trainer.strategy.barrier = lambda name=None, wait=trainer.strategy.barrier: (
            sys.exit() if trainer.interrupted else wait()
        )
    trainer.fit(Model(failing=(0,)), [0.0] * 2)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    # Forking, before any backend has started, spares the second process the slow imports.
    other = multiprocessing.get_context("fork").Process(None, run, args=(1, sys.argv[1]))
    other.daemon = True
    other.start()
    try:
        run(0, sys.argv[1])
    finally:
        other.kill()
