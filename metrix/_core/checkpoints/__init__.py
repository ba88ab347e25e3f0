"""Stores a metric's configuration, window and epoch. docs/checkpoints.md has the formats."""
