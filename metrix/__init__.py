"""Streaming evaluation metrics on JAX."""

from metrix import accumulators, callbacks, inputs, quant
from metrix._core.base import EvalMetric
from metrix._core.checkpoints.contents import CheckpointError
from metrix._core.checkpoints.file import load, save
from metrix._core.collection import Collection
from metrix._core.composite import CompositeEvalMetric
from metrix._core.derived import derived
from metrix._core.metric import Metric
from metrix._core.registry import alias, create, register
from metrix._core.shortcuts import evaluate, merge
from metrix._core.sync import sync
from metrix._engine.padding import pad_batch
from metrix._metrics.classification.accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from metrix._metrics.classification.agreement import MCC, PCC, BalancedAccuracy, CohenKappa
from metrix._metrics.classification.confidence import BrierScore, CalibrationError
from metrix._metrics.classification.confusion import ConfusionMatrix
from metrix._metrics.classification.likelihood import (
    CrossEntropy,
    NegativeLogLikelihood,
    Perplexity,
)
from metrix._metrics.classification.precision_recall import F1, FBeta, Jaccard, Precision, Recall
from metrix._metrics.classification.ranking import AUROC, AveragePrecision
from metrix._metrics.custom import CustomMetric, check_label_shapes, from_function, np
from metrix._metrics.regression import (
    MAE,
    MAPE,
    MSE,
    R2,
    RMSE,
    CosineSimilarity,
    PearsonCorrelation,
)
from metrix._metrics.values import Loss, Max, Mean, Min, Quantile, Std, Sum
from metrix._metrics.wrappers.bootstrap import Bootstrap
from metrix._metrics.wrappers.groups import PerGroup
from metrix._metrics.wrappers.rolling import Rolling
from metrix._plot import plot
from metrix._scoring import Batch, Comparison, Difference, Report, Score, Verdict, compare, score
from metrix.inputs._causes import InvalidInputError
from metrix.inputs._linear_head import LinearHead

__version__ = "0.1.0"

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "MAPE",
    "MCC",
    "MSE",
    "PCC",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "Batch",
    "BinaryAccuracy",
    "Bootstrap",
    "BrierScore",
    "CalibrationError",
    "CheckpointError",
    "CohenKappa",
    "Collection",
    "Comparison",
    "CompositeEvalMetric",
    "ConfusionMatrix",
    "CosineSimilarity",
    "CrossEntropy",
    "CustomMetric",
    "Difference",
    "EvalMetric",
    "FBeta",
    "InvalidInputError",
    "Jaccard",
    "LinearHead",
    "Loss",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "NegativeLogLikelihood",
    "PearsonCorrelation",
    "PerGroup",
    "Perplexity",
    "Precision",
    "Quantile",
    "Recall",
    "Report",
    "Rolling",
    "Score",
    "Std",
    "Sum",
    "TopKAccuracy",
    "Verdict",
    "accumulators",
    "alias",
    "callbacks",
    "check_label_shapes",
    "compare",
    "create",
    "derived",
    "evaluate",
    "from_function",
    "inputs",
    "load",
    "merge",
    "np",
    "pad_batch",
    "plot",
    "quant",
    "register",
    "save",
    "score",
    "sync",
]
