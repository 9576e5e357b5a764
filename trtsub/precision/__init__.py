"""Mixed precision and quantization, written into the graph."""
