"""Keeps one entry point working. The code is in `contrib/`."""
