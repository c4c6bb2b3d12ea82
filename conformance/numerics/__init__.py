"""Dtypes, special values, and sizes at which rounding or indexing goes wrong."""
