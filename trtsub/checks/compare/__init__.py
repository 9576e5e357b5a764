"""Decides whether an answer is near enough to the right one."""
