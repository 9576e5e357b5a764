"""Each size as an expression of the inputs' sizes, which gives both proofs and ranges."""
