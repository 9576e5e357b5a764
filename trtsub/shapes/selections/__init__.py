"""Finds the regions that work on the rows that a mask selects, and whether rows stay apart."""
