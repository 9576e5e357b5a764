"""Sequences, whose steps carry a state, such as a decoder's cache, from one to the next."""
