"""Finds, compiles, caches and records the bundles of a drop-in session."""
