"""Random graphs, compiled, run and compared with ONNX Runtime: `python -m tests.fuzz --help`."""
