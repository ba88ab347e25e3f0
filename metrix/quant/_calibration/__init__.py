"""Summarizes the inputs of a float model's layers, and chooses ranges from the summaries."""
