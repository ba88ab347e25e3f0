"""Pure array functions. They know nothing of metrics."""
