"""Checks where a command will write, before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from metrix._cli.messages import InputError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that can't be written, or that is an input under any name."""
    targets = [path for path in outputs if path is not None]
    if len({path.resolve() for path in targets}) < len(targets):
        raise InputError(f"{targets[0]} is named for two outputs")
    for path in targets:
        folder = path.resolve().parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {folder}")
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write {path}: {folder} is read-only; choose another place")
    if existing := [path for path in targets if path.exists()]:
        for source in (path for path in inputs if path is not None and path.exists()):
            if any(map(source.samefile, existing)):
                raise InputError(f"{source} is an input, and won't be overwritten")
