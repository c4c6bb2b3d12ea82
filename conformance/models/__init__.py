"""Whole models, small and with random weights."""
