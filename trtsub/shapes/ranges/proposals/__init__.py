"""Proposes ranges for a model whose user has given none."""
