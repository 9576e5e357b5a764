"""Proposes ranges where the user has given none, from dimensions' names or from requests."""
