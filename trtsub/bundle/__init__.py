"""The stored format: a folder with a manifest, plans, ONNX files and weights."""
