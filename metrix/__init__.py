"""Streaming evaluation metrics on JAX."""

from metrix import accumulators, inputs, quant
from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix._core.create import create
from metrix._core.invalid import InvalidInputError
from metrix._core.metric import Metric
from metrix._core.registry import alias, register
from metrix._metrics.accuracy import Accuracy, TopKAccuracy
from metrix._metrics.likelihood import CrossEntropy, NegativeLogLikelihood, Perplexity
from metrix._metrics.loss import Loss
from metrix._scoring import Batch, Report, Score, compare, score

__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "Batch",
    "CompositeEvalMetric",
    "CrossEntropy",
    "EvalMetric",
    "InvalidInputError",
    "Loss",
    "Metric",
    "NegativeLogLikelihood",
    "Perplexity",
    "Report",
    "Score",
    "TopKAccuracy",
    "accumulators",
    "alias",
    "compare",
    "create",
    "inputs",
    "quant",
    "register",
    "score",
]
