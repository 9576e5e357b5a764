"""The right answers, which the model's own nodes give on ONNX Runtime."""
