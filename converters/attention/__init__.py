"""Attention, its caches and its rotary positions."""
