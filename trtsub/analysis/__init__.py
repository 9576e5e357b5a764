"""Questions about a graph that several stages ask. Nothing here changes a graph."""
