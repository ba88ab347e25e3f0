"""Metrics of a classifier's scores or predicted classes."""
