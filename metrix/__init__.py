"""Streaming evaluation metrics on JAX."""

from metrix import accumulators, inputs
from metrix._core.base import EvalMetric
from metrix._core.composite import CompositeEvalMetric
from metrix._core.create import create
from metrix._core.invalid import InvalidInputError
from metrix._core.metric import Metric
from metrix._core.registry import alias, register
from metrix._metrics.accuracy import Accuracy, TopKAccuracy
from metrix._metrics.likelihood import CrossEntropy, NegativeLogLikelihood, Perplexity
from metrix._metrics.loss import Loss

__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "CompositeEvalMetric",
    "CrossEntropy",
    "EvalMetric",
    "InvalidInputError",
    "Loss",
    "Metric",
    "NegativeLogLikelihood",
    "Perplexity",
    "TopKAccuracy",
    "accumulators",
    "alias",
    "create",
    "inputs",
    "register",
]
