"""Checks results: each engine in a compile, and a whole bundle in `verify`."""
