"""Scores a model on batches, and compares two."""

from metrix._scoring.batch import Batch
from metrix._scoring.comparing import compare
from metrix._scoring.comparison import Comparison
from metrix._scoring.evaluation import Score, score
from metrix._scoring.report import Report
from metrix._scoring.scorer import Scorer
from metrix._scoring.verdict import Difference, Verdict

__all__ = [
    "Batch",
    "Comparison",
    "Difference",
    "Report",
    "Score",
    "Scorer",
    "Verdict",
    "compare",
    "score",
]
