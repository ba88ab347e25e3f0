"""One instance of every registered metric, and of each variant that takes another path."""

import hypothesis
import numpy as np

import metrix
from metrix.testing import batches_for


def absolute_errors(labels, preds):
    return np.abs(labels - preds).sum(), labels.size


def within_one(labels, preds):
    return abs(labels - preds) <= 1


CLASSIFICATION = {
    "accuracy": lambda: metrix.Accuracy(),
    "binary accuracy": lambda: metrix.BinaryAccuracy(threshold=0.5),
    "top-2, one-hot": lambda: metrix.TopKAccuracy(2, one_hot=True),
    "cross-entropy": lambda: metrix.CrossEntropy(from_logits=True),
    "soft log-likelihood": lambda: metrix.NegativeLogLikelihood(soft_labels=True),
    "perplexity": lambda: metrix.Perplexity(ignore_label=1),
    "precision": lambda: metrix.Precision(threshold=0.25, from_logits=True),
    "recall": lambda: metrix.Recall(num_classes=3, average=None),
    "f1": lambda: metrix.F1(num_classes=3, ignore_label=0),
    "fbeta": lambda: metrix.FBeta(beta=2, num_classes=3, average="weighted"),
    "jaccard": lambda: metrix.Jaccard(num_classes=3, multilabel=True, average="micro"),
    "mcc": lambda: metrix.MCC(),
    "pcc": lambda: metrix.PCC(num_classes=4),
    "kappa": lambda: metrix.CohenKappa(num_classes=4, weights="linear"),
    "balanced accuracy": lambda: metrix.BalancedAccuracy(num_classes=3),
    "confusion matrix": lambda: metrix.ConfusionMatrix(num_classes=3),
    "calibration error": lambda: metrix.CalibrationError(),
    "brier score": lambda: metrix.BrierScore(from_logits=True),
}
OTHERS = {
    "auroc": lambda: metrix.AUROC(resolution=3),
    "average precision": lambda: metrix.AveragePrecision(num_classes=3, resolution=2),
    "mae": lambda: metrix.MAE(),
    "mse": lambda: metrix.MSE(),
    "rmse": lambda: metrix.RMSE(),
    "mape": lambda: metrix.MAPE(),
    "r2": lambda: metrix.R2(num_outputs=2),
    "pearson": lambda: metrix.PearsonCorrelation(),
    "cosine": lambda: metrix.CosineSimilarity(),
    "mean": lambda: metrix.Mean(),
    "loss": lambda: metrix.Loss(),
    "sum": lambda: metrix.Sum(),
    "min": lambda: metrix.Min(),
    "max": lambda: metrix.Max(),
    "std": lambda: metrix.Std(),
    "quantile": lambda: metrix.Quantile(q=[0.25, 0.5], resolution=3),
    "per group": lambda: metrix.PerGroup(metrix.F1(num_classes=3), 3),
    "bootstrap": lambda: metrix.Bootstrap("mae", 4),
    "from_function": lambda: metrix.from_function(within_one),
    "custom": lambda: metrix.CustomMetric(absolute_errors),
    "composite": lambda: metrix.create(["mae", ["max"], metrix.np(absolute_errors)]),
}
EVERY = CLASSIFICATION | OTHERS


def example_for(metric):
    """Some batch that the metric takes."""
    return hypothesis.find(
        batches_for(metric),
        lambda batch: len(batch[1]) > 3,
        settings=hypothesis.settings(phases=["generate"]),
    )
