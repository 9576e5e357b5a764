"""Runs bundles. It imports nothing of the compiler, nor onnx."""
