"""Scores a model on batches, and compares two."""

from metrix._scoring._batch import Batch

__all__ = ["Batch"]
