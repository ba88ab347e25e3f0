"""Quantizes ONNX graphs. It needs the onnx extra, so it is imported on use."""
