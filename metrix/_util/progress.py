"""Lines on standard error that say how far long work has come."""

import contextlib
import contextvars
import math
import sys
import time
from collections.abc import Iterator

from metrix._util.text import printable

QUIET_SECONDS = 3.0  # Work that ends sooner says nothing.

_shown_from = contextvars.ContextVar("shown_from", default=math.inf)


@contextlib.contextmanager
def shown(is_wanted: bool = True, *, at_once: bool = False) -> Iterator[None]:
    """Show the steps that are taken within, unless a caller further out shows them already."""
    start = time.monotonic() + (0 if at_once else QUIET_SECONDS) if is_wanted else math.inf
    token = _shown_from.set(min(start, _shown_from.get()))
    try:
        yield
    finally:
        _shown_from.reset(token)


def step(line: str) -> None:
    if time.monotonic() >= _shown_from.get():
        print(f"metrix: {printable(line)}", file=sys.stderr, flush=True)
