"""Quantization to int8, fp8 and int4."""
