from pathlib import Path

import lightning
import pytest
import torch

import metrix
from metrix.integrations.lightning import LogMetrics

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

# Release 0.2 wrote it of `Counting()`, after three batches of four, with windows of two.
CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "lightning_v0_2.ckpt"


class Counting(lightning.LightningModule):
    """Training step s adds 10 ** s, so a sum's digits say which steps it covers."""

    def __init__(self, metric="sum"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.metric, self.held_out = metrix.create(metric), metrix.Mean()

    def configure_callbacks(self):
        return LogMetrics(train=self.metric, val=self.held_out, test=self.held_out)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.metric.update(None, [10.0**self.global_step])
        return self.weight**2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.held_out.update(None, [batch])

    test_step = validation_step


class Windows(lightning.pytorch.loggers.Logger):
    name = version = "windows"

    def __init__(self):
        self.sums = []

    def log_metrics(self, metrics, step):
        self.sums += [value for name, value in metrics.items() if name == "window/sum"]

    def log_hyperparams(self, params):
        pass


def quiet(**options):
    off = {f"enable_{x}": False for x in ("progress_bar", "checkpointing", "model_summary")}
    return lightning.Trainer(accelerator="cpu", logger=Windows(), **off, **options)


def test_loaders_are_kept_apart_under_lightnings_names():
    trainer, model = quiet(max_epochs=1, num_sanity_val_steps=0), Counting()
    trainer.fit(model, [0.0], [iter([1.0, 1.0]), iter([0.0])])
    assert trainer.callback_metrics["val/mean/dataloader_idx_0"] == 1
    assert trainer.callback_metrics["val/mean/dataloader_idx_1"] == 0
    assert trainer.validate(model, iter([2.0, 4.0]), verbose=False) == [{"val/mean": 3}]


def test_loaders_may_also_be_a_metrics_groups():
    class Grouped(Counting):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.held_out.update(None, [batch], group=[dataloader_idx])

    model = Grouped()
    model.held_out = metrix.PerGroup(metrix.Mean(), 2)
    found = quiet().test(model, [iter([1.0]), iter([5.0])], verbose=False)[0]
    model.held_out.update(None, [1.0], group=[0])
    assert model.held_out.result(prefix="test/").items() <= found.items()


@pytest.mark.parametrize(("batches", "accumulated"), [(3, 1), (6, 2)])
def test_windows_stay_in_step_through_a_second_fit(batches, accumulated):
    trainer = quiet(max_epochs=1, log_every_n_steps=2, accumulate_grad_batches=accumulated)
    model = Counting()
    trainer.fit(model, [0.0] * batches)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, [0.0] * batches)
    assert trainer.logger.sums == [accumulated * x for x in (11, 1000, 110000)]


def test_a_released_checkpoint_resumes_its_window_and_its_epoch():
    trainer = quiet(max_epochs=1, log_every_n_steps=2)
    trainer.fit(Counting(), [0.0] * 4, ckpt_path=CHECKPOINT)
    assert (trainer.logger.sums, trainer.callback_metrics["train/sum"]) == ([1100], 1111)


def test_a_changed_training_metric_stops_only_an_epoch_that_was_under_way(tmp_path):
    model = Counting(["sum", "max"])
    assert quiet().test(model, iter([2.0]), CHECKPOINT, verbose=False) == [{"test/mean": 2}]
    with pytest.raises(metrix.CheckpointError, match="resume from the end of an epoch"):
        quiet(max_epochs=1).fit(model, [0.0] * 4, ckpt_path=CHECKPOINT)
    first, second = quiet(max_epochs=1), quiet(max_epochs=2)
    first.fit(Counting(), [0.0])
    first.save_checkpoint(tmp_path / "epoch.ckpt")
    second.fit(model, [0.0], ckpt_path=tmp_path / "epoch.ckpt")
    assert second.callback_metrics["train/max"] == 10


def test_each_test_run_starts_anew():
    class Model(lightning.LightningModule):
        def test_step(self, batch):
            metric.update(*batch)

    metric = metrix.Accuracy()
    trainer = quiet(callbacks=LogMetrics(test=metric))
    for preds, value in [([1, 0], 0.5), ([1, 1], 1.0)]:
        batches = iter([torch.tensor([[1, 1], preds])])
        assert trainer.test(Model(), batches, verbose=False) == [{"test/accuracy": value}]


def test_what_cannot_work_is_refused():
    metric = metrix.Accuracy()
    with pytest.raises(ValueError, match=r"metric\.clone\(\)"):
        LogMetrics(train=metrix.create([metric, "f1"]), val=metric)
    with pytest.raises(TypeError, match="val must be the metric that the step updates"):
        LogMetrics(val="accuracy")
