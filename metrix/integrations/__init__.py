"""Adapters for training frameworks. Import the one you need; only then is its framework imported.

- `metrix.integrations.keras`: a metric for `model.compile`.
- `metrix.integrations.lightning`: a callback that logs, syncs and checkpoints metrics.
- `metrix.integrations.transformers`: a `compute_metrics` for `Trainer`.
"""
