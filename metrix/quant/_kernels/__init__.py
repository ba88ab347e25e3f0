"""Number formats, rounding, and products of codes. They know nothing of models."""
