"""Searches that compile a model several times and measure the results."""
