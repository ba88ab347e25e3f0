"""The batches that a model is run on, and the part of its outputs that is judged."""
