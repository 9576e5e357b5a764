"""Checks results, machines and speed."""
