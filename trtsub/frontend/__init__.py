"""Reads a model's files, and brings the model into the one form that the compiler works on."""
