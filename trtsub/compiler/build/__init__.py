"""Chooses a backend, and has it build engines in a worker process."""
