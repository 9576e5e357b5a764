"""Reads ONNX models, works out their types and sizes, and cuts them into pieces."""
