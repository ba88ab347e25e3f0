"""Stores a metric's configuration, window and epoch. docs/checkpoints.md has the formats."""

from typing import Any

from metrix._core import members
from metrix._core.base import EvalMetric
from metrix._core.checkpoints import contents, file, tree
from metrix._core.checkpoints.contents import CheckpointError
from metrix._util.files import PathLike

__all__ = ["CheckpointError", "load", "load_state_dict", "save", "state_dict"]


def save(metric: EvalMetric, path: PathLike) -> None:
    """Write a metric to a file, atomically. It holds no pickle, and later releases read it."""
    file.write(contents.capture(metric, keep_empty=False), path)


def load(path: PathLike, like: EvalMetric | None = None) -> EvalMetric:
    """A new metric, as `save` wrote it. It goes on with any devices.

    Args:
        path: the file.
        like: a metric made as the saved one was, which is not changed. It is needed for those
            made of a function, and for classes that are not registered.

    Raises:
        CheckpointError: if the file is damaged, foreign, newer or of another metric.
    """
    with contents.errors_of(f"cannot load {path}"):
        stored = file.read(path)
        metric = contents.rebuild(stored) if like is None else members.copy_to_fill(like)
        contents.restore(metric, stored)
    return metric


def state_dict(metric: EvalMetric) -> dict[str, Any]:
    return tree.pack(contents.capture(metric, keep_empty=True))


def load_state_dict(metric: EvalMetric, state: Any) -> None:
    with contents.errors_of("cannot load this state dict"):
        contents.restore(metric, tree.unpack(state))
