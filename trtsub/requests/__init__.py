"""Requests: checking them against a model's inputs, making them up, and their files."""
