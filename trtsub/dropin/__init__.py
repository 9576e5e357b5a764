"""`trtsub.InferenceSession`: ONNX Runtime's session, with engines that arrive while it serves."""
