"""Compiles a decoder so that its engine keeps the cache. `runtime/sequence` runs the result.

In the order of a compile: `detect` finds the caches, and `profiles` gives their ranges.
`fuse_attention` makes one op of each attention over a cache. `host_split` then parts the graph into
an engine, whose cache `kv_cache` extends in place, and a small model for the host.
"""
