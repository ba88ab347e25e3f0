"""Intervals for `Bootstrap` and `compare` alike, found by leaving folds of examples out."""
