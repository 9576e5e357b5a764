"""Measures time: `trtsub.profile` and `trtsub bench`."""
