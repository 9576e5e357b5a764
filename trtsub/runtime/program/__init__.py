"""A bundle's segments as a list of instructions, which each request runs in order."""
