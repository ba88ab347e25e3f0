"""Decides each layer's format and range, and keeps those decisions in files."""
