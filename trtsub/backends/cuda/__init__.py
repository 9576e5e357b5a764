"""CUDA, below any one backend: drivers, streams, buffers, and tensors of other libraries."""
