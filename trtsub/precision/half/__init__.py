"""Mixed precision in fp16 and bf16."""
