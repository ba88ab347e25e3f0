"""Stores a metric's configuration, window and epoch. docs/formats.md has the formats."""
