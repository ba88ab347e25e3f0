"""Metrics that compare strings. They count on the host, and most need the `text` extra."""
