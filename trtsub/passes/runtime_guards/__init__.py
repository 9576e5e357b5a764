"""Adds what lets the runtime notice a bad index, a lost NaN or an overflow in a request."""
