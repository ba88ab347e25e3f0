import logging

import pytest

import metrix
from metrix.callbacks import _fit, _loggers, _progress


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


class Watched(metrix.Accuracy):
    """Notes each update and each read in `events`."""

    def __init__(self):
        super().__init__()
        self.events = []

    def update(self, *args, **kwargs):
        self.events.append("update")
        super().update(*args, **kwargs)

    def get(self):
        self.events.append("read")
        return super().get()

    def get_global(self):
        self.events.append("read")
        return super().get_global()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (_fit, _loggers, _progress):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "metrix")
    return caplog


@pytest.fixture
def watched():
    return Watched()
