"""Ops that a backend lacks or gets wrong, as plain arithmetic."""
