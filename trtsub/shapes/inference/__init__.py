"""Types and shapes that hold for every request, from ONNX's schemas and ONNX Runtime's kernels."""
