"""Reduces a failing case, or a random graph, to a minimal script that reproduces the failure."""
