"""Turns marked nodes into an ordered list of segments. The result is plain data."""
