"""Bundles behind a server: Triton, batching and Prometheus metrics."""
