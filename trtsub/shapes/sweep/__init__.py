"""Follows the sizes of thousands of requests at once, to find those that peak inside a range.

A size is a float64 column with an entry for each request, or one number if all agree. NaN is a
size that is not known.
"""
