"""Other ops from outside ONNX's default domain: ONNX Runtime's, TensorRT's and ai.onnx.ml."""
