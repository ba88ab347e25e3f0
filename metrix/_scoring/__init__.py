"""Scores a model on batches, and compares two."""

from metrix._scoring._batch import Batch
from metrix._scoring._compare import compare
from metrix._scoring._report import Report
from metrix._scoring._score import Score, score
from metrix._scoring._scorer import Scorer
from metrix._scoring._verdict import Difference, Verdict

__all__ = ["Batch", "Difference", "Report", "Score", "Scorer", "Verdict", "compare", "score"]
