"""A model's recorded outputs, which stand in for it as a baseline."""
