"""Keeps onnxruntime from reporting to Microsoft, which its official builds do by default."""

import os
import sys

_SWITCH = "ORT_DISABLE_TELEMETRY"


def turn_off_telemetry() -> None:
    """Turn it off in this process and its children, unless the user has set the switch to 0."""
    os.environ[_SWITCH] = os.environ.get(_SWITCH) or "1"
    # onnxruntime reads the switch only as it starts, and some builds for Windows never do.
    if os.environ[_SWITCH] == "1" and (runtime := sys.modules.get("onnxruntime")):
        runtime.disable_telemetry_events()
