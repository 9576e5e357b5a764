"""Passes over an engine's graph. `compiler/passes.py` lists them in their order."""
