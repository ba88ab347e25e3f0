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
FAMILIES = {
    "binary cross-entropy": lambda: metrix.BinaryCrossEntropy(),
    "specificity": lambda: metrix.Specificity(num_classes=3, multilabel=True, classes=[0, 2]),
    "subset accuracy": lambda: metrix.SubsetAccuracy(num_classes=2),
    "hamming loss": lambda: metrix.HammingLoss(threshold=0.5),
    "dice": lambda: metrix.Dice(num_classes=3, multilabel=True, average="samples"),
    "report": lambda: metrix.ClassificationReport(num_classes=3),
    "exact average precision": lambda: metrix.AveragePrecision(num_classes=3, exact=True),
    "smape": lambda: metrix.SMAPE(),
    "wape": lambda: metrix.WAPE(num_outputs=2),
    "msle": lambda: metrix.MSLE(),
    "pinball": lambda: metrix.PinballLoss(q=0.75),
    "explained variance": lambda: metrix.ExplainedVariance(),
    "spearman": lambda: metrix.SpearmanCorrelation(),
    "ndcg": lambda: metrix.NDCG(k=3, gain="exponential"),
    "mrr": lambda: metrix.MRR(empty="skip"),
    "map": lambda: metrix.MeanAveragePrecision(),
    "precision at k": lambda: metrix.PrecisionAtK(k=2),
    "recall at k": lambda: metrix.RecallAtK(k=2, min_relevance=2),
    "hit rate": lambda: metrix.HitRate(k=1),
    "wer": lambda: metrix.WER(),
    "cer": lambda: metrix.CER(normalize="basic"),
    "bleu": lambda: metrix.BLEU(max_order=2),
    "chrf": lambda: metrix.ChrF(),
    "rouge": lambda: metrix.ROUGE(),
    "exact match": lambda: metrix.ExactMatch(),
    "psnr": lambda: metrix.PSNR(data_range=1, channel_axis=1),
    "ssim": lambda: metrix.SSIM(data_range=1),
    "frechet": lambda: metrix.FrechetDistance(num_features=1),
    "detection": lambda: metrix.DetectionAP(box_format="xyxy", num_classes=2),
    "pass at k": lambda: metrix.PassAtK(2),
    "majority vote": lambda: metrix.MajorityVote(),
    "crps": lambda: metrix.CRPS(),
    "entropy": lambda: metrix.Entropy(from_logits=True),
    "kl": lambda: metrix.KLDivergence(from_logits=True),
    "bits per byte": lambda: metrix.BitsPerByte([1, 4, 2]),
    "token f1": lambda: metrix.TokenF1(),
    "entity f1": lambda: metrix.EntityF1(),
    "max error": lambda: metrix.MaxError(),
    "median error": lambda: metrix.MedianAbsoluteError(resolution=3),
    "tweedie": lambda: metrix.TweedieDeviance(power=1.5),
    "concordance": lambda: metrix.ConcordanceCorrelation(),
    "adjusted rand": lambda: metrix.AdjustedRand(num_classes=3),
    "mutual info": lambda: metrix.NormalizedMutualInfo(num_classes=3),
    "snr": lambda: metrix.SNR(),
    "si-sdr": lambda: metrix.SISDR(),
    "ms-ssim": lambda: metrix.MSSSIM(data_range=1, scale_weights=[1]),
    "dice per picture": lambda: metrix.Dice(num_classes=3, classes=[1, 2], per_picture=True),
}
EVERY = CLASSIFICATION | OTHERS | FAMILIES
# Metrics that take the same batches are checked as one composite, which shares the compiling.
TOGETHER = [
    "recall + f1 + fbeta + balanced accuracy + confusion matrix + report"
    " + adjusted rand + mutual info",
    "perplexity + calibration error + bits per byte",
    "cross-entropy + brier score",
    "jaccard + specificity + dice",
    "binary accuracy + hamming loss",
    "mse + rmse + mape + smape + pinball + max error + median error",
    "pearson + concordance",
    "tweedie + binary cross-entropy + msle",
    "r2 + wape",
    "loss + sum + min + max",
    "ndcg + mrr + map + precision at k + recall at k + hit rate",
    "wer + cer + bleu + chrf + rouge + exact match + token f1",
    "pass at k + majority vote + crps",
    "kl + entropy",
    "cosine + snr + si-sdr",
    "ssim + ms-ssim",
]
GROUPS = TOGETHER + [name for name in EVERY if name not in " + ".join(TOGETHER).split(" + ")]


def example_for(metric):
    """Some batch that the metric takes."""
    return hypothesis.find(
        batches_for(metric),
        lambda batch: len(batch[1]) > 3,
        settings=hypothesis.settings(phases=["generate"]),
    )
