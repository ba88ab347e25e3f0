"""Helpers that know nothing of metrics: files, optional imports, argument checks and messages."""
