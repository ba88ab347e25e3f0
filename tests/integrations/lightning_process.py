"""Two processes of a Lightning run on loopback, stopped and resumed, for test_lightning.py."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import jax
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import metrix
from metrix.integrations.lightning import LogMetrics


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        self.found = []

    def log_metrics(self, metrics, step):
        self.found += [item for item in metrics.items() if item[0] != "epoch"]

    def log_hyperparams(self, params):
        pass


class Model(lightning.LightningModule):
    """At step s, process r sees r + 1 rows of the value 10 s + r."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = metrix.create([metrix.Mean(), metrix.Sum()])
        self.held_out = metrix.Mean()

    def configure_callbacks(self):
        return LogMetrics(train=self.seen, val=self.held_out)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.seen.update(None, self.rows())
        return self.weight**2

    def validation_step(self, batch):
        self.held_out.update(None, self.rows())

    def rows(self):
        return torch.full((self.global_rank + 1,), 10.0 * self.global_step + self.global_rank)


def run(rank, folder):
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": "0"}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = []
    for checkpoint in (None, f"{folder}/step=3.ckpt"):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(cluster_environment=LightningEnvironment()),
            logger=Recorder(),
            callbacks=ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3),
            max_epochs=2,
            log_every_n_steps=2,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Model(), [0.0] * 4, [0.0], ckpt_path=checkpoint, weights_only=True)
        found.append(trainer.logger.found)
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    # Forking, before any backend has started, spares the second process the slow imports.
    other = multiprocessing.get_context("fork").Process(None, run, args=(1, sys.argv[1]))
    other.daemon = True
    other.start()
    run(0, sys.argv[1])
    other.join()
    sys.exit(other.exitcode)
