"""ONNX files as models. Only `as_models` imports this package, since it needs the onnx extra."""
