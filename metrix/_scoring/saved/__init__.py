"""Judges predictions that were made earlier."""
