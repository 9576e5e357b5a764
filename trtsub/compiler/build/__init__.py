"""Asks the backend to parse, build and run engines, and learns from those that fail."""
