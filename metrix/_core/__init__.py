"""What a metric is: the protocol, composites, the registry and checkpoints."""
