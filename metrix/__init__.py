"""Streaming evaluation metrics on JAX."""

import importlib as _importlib
import typing as _typing

from metrix import accumulators, inputs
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
from metrix._metrics.audio import SISDR, SNR
from metrix._metrics.classification.accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from metrix._metrics.classification.agreement import MCC, PCC, BalancedAccuracy, CohenKappa
from metrix._metrics.classification.clustering import AdjustedRand, NormalizedMutualInfo
from metrix._metrics.classification.confidence import BrierScore, CalibrationError
from metrix._metrics.classification.confusion import ConfusionMatrix
from metrix._metrics.classification.information import Entropy, KLDivergence
from metrix._metrics.classification.likelihood import (
    BitsPerByte,
    CrossEntropy,
    NegativeLogLikelihood,
    Perplexity,
)
from metrix._metrics.classification.multilabel import (
    BinaryCrossEntropy,
    HammingLoss,
    SubsetAccuracy,
)
from metrix._metrics.classification.precision_recall import (
    F1,
    Dice,
    FBeta,
    Jaccard,
    Precision,
    Recall,
    Specificity,
)
from metrix._metrics.classification.ranking import AUROC, AveragePrecision
from metrix._metrics.classification.report import ClassificationReport
from metrix._metrics.custom import CustomMetric, check_label_shapes, from_function, np
from metrix._metrics.detection.coco import DetectionAP
from metrix._metrics.image.frechet import FrechetDistance
from metrix._metrics.image.quality import MSSSIM, PSNR, SSIM
from metrix._metrics.regression.correlation import (
    ConcordanceCorrelation,
    CosineSimilarity,
    PearsonCorrelation,
    SpearmanCorrelation,
)
from metrix._metrics.regression.errors import (
    MAE,
    MAPE,
    MSE,
    MSLE,
    RMSE,
    SMAPE,
    WAPE,
    MaxError,
    MedianAbsoluteError,
    PinballLoss,
)
from metrix._metrics.regression.forecasts import CRPS, TweedieDeviance
from metrix._metrics.regression.variance import R2, ExplainedVariance
from metrix._metrics.retrieval import (
    MRR,
    NDCG,
    HitRate,
    MeanAveragePrecision,
    PrecisionAtK,
    RecallAtK,
)
from metrix._metrics.text.errors import CER, WER, ExactMatch
from metrix._metrics.text.rouge import ROUGE
from metrix._metrics.text.sampling import MajorityVote, PassAtK
from metrix._metrics.text.spans import EntityF1, TokenF1
from metrix._metrics.text.translation import BLEU, ChrF
from metrix._metrics.values import Loss, Max, Mean, Min, Quantile, Std, Sum
from metrix._metrics.wrappers.bootstrap import Bootstrap
from metrix._metrics.wrappers.groups import PerGroup
from metrix._metrics.wrappers.rolling import Rolling
from metrix._plot import plot
from metrix._util.telemetry import turn_off_telemetry as _turn_off_telemetry
from metrix.inputs._causes import InvalidInputError
from metrix.inputs._linear_head import LinearHead

if _typing.TYPE_CHECKING:
    from metrix import callbacks, quant
    from metrix._scoring import (
        Batch,
        Comparison,
        Difference,
        Report,
        Score,
        Verdict,
        compare,
        compare_predictions,
        record,
        score,
        text_batches,
        with_size,
    )
else:

    def __getattr__(name):
        """The parts that run models are half of the time of an import, so they wait until used."""
        if name not in __all__:
            raise AttributeError(f"module 'metrix' has no attribute {name!r}")
        if name == "compare":  # Importing `quant` fills `layer_probes`; see _scoring/layers.py.
            _importlib.import_module("metrix.quant")
        if name in ("callbacks", "quant"):
            return _importlib.import_module(f"metrix.{name}")
        return getattr(_importlib.import_module("metrix._scoring"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


_turn_off_telemetry()

__version__ = "0.3.0"

__all__ = [
    "AUROC",
    "BLEU",
    "CER",
    "CRPS",
    "F1",
    "MAE",
    "MAPE",
    "MCC",
    "MRR",
    "MSE",
    "MSLE",
    "MSSSIM",
    "NDCG",
    "PCC",
    "PSNR",
    "R2",
    "RMSE",
    "ROUGE",
    "SISDR",
    "SMAPE",
    "SNR",
    "SSIM",
    "WAPE",
    "WER",
    "Accuracy",
    "AdjustedRand",
    "AveragePrecision",
    "BalancedAccuracy",
    "Batch",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "BitsPerByte",
    "Bootstrap",
    "BrierScore",
    "CalibrationError",
    "CheckpointError",
    "ChrF",
    "ClassificationReport",
    "CohenKappa",
    "Collection",
    "Comparison",
    "CompositeEvalMetric",
    "ConcordanceCorrelation",
    "ConfusionMatrix",
    "CosineSimilarity",
    "CrossEntropy",
    "CustomMetric",
    "DetectionAP",
    "Dice",
    "Difference",
    "EntityF1",
    "Entropy",
    "EvalMetric",
    "ExactMatch",
    "ExplainedVariance",
    "FBeta",
    "FrechetDistance",
    "HammingLoss",
    "HitRate",
    "InvalidInputError",
    "Jaccard",
    "KLDivergence",
    "LinearHead",
    "Loss",
    "MajorityVote",
    "Max",
    "MaxError",
    "Mean",
    "MeanAveragePrecision",
    "MedianAbsoluteError",
    "Metric",
    "Min",
    "NegativeLogLikelihood",
    "NormalizedMutualInfo",
    "PassAtK",
    "PearsonCorrelation",
    "PerGroup",
    "Perplexity",
    "PinballLoss",
    "Precision",
    "PrecisionAtK",
    "Quantile",
    "Recall",
    "RecallAtK",
    "Report",
    "Rolling",
    "Score",
    "SpearmanCorrelation",
    "Specificity",
    "Std",
    "SubsetAccuracy",
    "Sum",
    "TokenF1",
    "TopKAccuracy",
    "TweedieDeviance",
    "Verdict",
    "accumulators",
    "alias",
    "callbacks",
    "check_label_shapes",
    "compare",
    "compare_predictions",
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
    "record",
    "register",
    "save",
    "score",
    "sync",
    "text_batches",
    "with_size",
]
