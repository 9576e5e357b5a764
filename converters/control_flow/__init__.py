"""Loops, sequences and recurrent layers."""
