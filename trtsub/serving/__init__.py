"""trtsub inside a service: the drop-in session, Triton, and metrics."""
