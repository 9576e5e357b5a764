"""Exact rewrites of an engine's graph, which make its backend build fewer kernels."""
