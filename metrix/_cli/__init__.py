"""The `metrix` command."""

from metrix._cli.main import main

__all__ = ["main"]
