"""Decides whether a bundle's engines serve, by comparing them with the caller's own session."""
