"""Makes up the requests that checks run."""
