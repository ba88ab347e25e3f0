"""ONNX files as models. This package needs the onnx extra, so it is imported on use."""
