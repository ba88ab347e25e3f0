"""onnxruntime's telemetry is off by default. A stand-in takes its place, so nothing is sent."""

import os
import subprocess
import sys
import types

import pytest

from metrix._util.telemetry import turn_off_telemetry

SWITCH = "ORT_DISABLE_TELEMETRY"


def test_it_is_off_before_the_user_imports_onnxruntime(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(f"import os; print(os.environ.get({SWITCH!r}))")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import metrix, onnxruntime"
    unset = {name: value for name, value in os.environ.items() if name != SWITCH}
    assert subprocess.check_output([sys.executable, "-c", code], env=unset, text=True) == "1\n"


@pytest.mark.parametrize(("before", "after"), [("", "1"), ("1", "1"), ("0", "0")])
def test_a_runtime_that_has_started_is_silenced_unless_the_user_chose(monkeypatch, before, after):
    runtime = types.SimpleNamespace(sends=True)
    runtime.disable_telemetry_events = lambda: setattr(runtime, "sends", False)
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setenv(SWITCH, before)
    turn_off_telemetry()
    assert (os.environ[SWITCH], runtime.sends) == (after, after == "0")
