"""Classification, ranking and regression metrics beside torcheval and torchmetrics."""

import jax
import numpy as np
import torch
import torcheval.metrics as te
import torchmetrics as tm

import metrix
from benchmarks.harness import print_table, race
from benchmarks.streams import make_batches, on_device, streaming
from benchmarks.tensors import TORCH_DEVICE, as_tensors

BATCH = 65_536


def contenders(ours, torcheval, torchmetrics, batches, repeats):
    return {
        "metrix": streaming(ours, on_device(batches) * repeats),
        "metrix, NumPy input": streaming(ours, batches * repeats),
        "torcheval": with_torch(torcheval, as_tensors(batches) * repeats),
        "torchmetrics": with_torch(torchmetrics, as_tensors(batches) * repeats),
    }


def with_torch(members, tensors):
    members = [member.to(TORCH_DEVICE) for member in members]

    @torch.inference_mode()
    def run():
        for member in members:
            member.reset()
        for labels, preds in tensors:
            for member in members:
                member.update(preds, labels)
        results = [member.compute() for member in members]
        each = [x for r in results for x in (r.values() if isinstance(r, dict) else [r])]
        return [x.numpy(force=True) for x in each]

    return run


def classification():
    batches, count = make_batches((4096, 1000)), 1000
    macro, quick = {"num_classes": count, "average": "macro"}, {"validate_args": False}
    ours = [metrix.create(name, **macro) for name in ("precision", "recall", "f1")]
    ours = metrix.create(["acc", *ours, metrix.ConfusionMatrix(num_classes=count)])
    theirs = [te.MulticlassPrecision, te.MulticlassRecall, te.MulticlassF1Score]
    kinds = tm.classification
    grouped = {
        "a": kinds.MulticlassAccuracy(count, average="micro", **quick),
        "b": kinds.MulticlassPrecision(**macro, **quick),
        "c": kinds.MulticlassRecall(**macro, **quick),
        "d": kinds.MulticlassF1Score(**macro, **quick),
        "e": kinds.MulticlassConfusionMatrix(count, **quick),
    }
    apart = [
        te.MulticlassAccuracy(),
        *(c(**macro) for c in theirs),
        te.MulticlassConfusionMatrix(count),
    ]
    return contenders(ours, apart, [tm.MetricCollection(grouped)], batches, 12)


def ranking():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=10**7)
    scores = (1 / (1 + np.exp(-rng.normal(labels, 1)))).astype("f4")
    batches = [(labels[i : i + BATCH], scores[i : i + BATCH]) for i in range(0, 10**7, BATCH)]
    exact = tm.classification.BinaryAUROC(validate_args=False)
    return contenders(metrix.AUROC(), [te.BinaryAUROC()], [exact], batches, 1)


def regression():
    rng = np.random.default_rng(0)
    batches = [
        (y, y + 0.5 * rng.standard_normal(BATCH, "f4"))
        for y in rng.standard_normal((4, BATCH), "f4")
    ]
    ours = metrix.create(["mae", "mse", "r2", "pearsonr"])
    mae, pearson = tm.MeanAbsoluteError, tm.PearsonCorrCoef
    # torcheval has no MAE and no Pearson, so it borrows those.
    torcheval = [mae(), te.MeanSquaredError(), te.R2Score(), pearson()]
    torchmetrics = [mae(), tm.MeanSquaredError(), tm.R2Score(), pearson()]
    return contenders(ours, torcheval, torchmetrics, batches, 100)


def long_vectors():
    rng = np.random.default_rng(0)
    batches = [tuple(rng.standard_normal((2, 10**6), "f4")) for _ in range(4)]
    return contenders(metrix.MSE(), [te.MeanSquaredError()], [tm.MeanSquaredError()], batches, 25)


WORK = {
    "accuracy, macro precision, recall and F1, confusion matrix: 48 x (4096, 1000)": classification,
    "AUROC: 10 M scores in batches of 65,536": ranking,
    "MAE, MSE, R2, Pearson: 400 x 65,536": regression,
    "MSE alone: 100 x 1,000,000": long_vectors,
}


def main():
    rows = []
    for title, make in WORK.items():
        timed = race(make(), rounds=3)
        for timing in timed.values():
            for found, wanted in zip(timing.result, timed["metrix"].result, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-4)
        lead = (
            min(timed[n].seconds for n in ("torcheval", "torchmetrics")) / timed["metrix"].seconds
        )
        rows.append([title, *(f"{t.seconds * 1e3:,.0f}" for t in timed.values()), f"{lead:.1f}x"])
    print_table("The catalogue, milliseconds per stream", ["", *timed, "lead"], rows)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(metrix.AUROC().init()))
    print(f"\nAUROC's state: {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
