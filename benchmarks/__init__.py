"""Benchmarks. Run them all with `python -m benchmarks`, or name some."""

import os

# JAX would take most of a GPU's memory, which the peers need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import.
