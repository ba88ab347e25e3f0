"""Scores a model on batches, and compares two."""

from metrix._data.batch import Batch
from metrix._models import with_size
from metrix._scoring.compare_models import compare
from metrix._scoring.feeding import Scorer
from metrix._scoring.recording import record, text_batches
from metrix._scoring.report.comparison import Comparison
from metrix._scoring.report.report import Report
from metrix._scoring.saved.predictions import compare_predictions
from metrix._scoring.score_model import Score, score
from metrix._statistics.verdict import Difference, Verdict

__all__ = [
    "Batch",
    "Comparison",
    "Difference",
    "Report",
    "Score",
    "Scorer",
    "Verdict",
    "compare",
    "compare_predictions",
    "record",
    "score",
    "text_batches",
    "with_size",
]
