"""Runs a model on sample data, to find the magnitudes that autocast has to allow for."""
