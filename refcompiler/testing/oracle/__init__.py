"""Decides whether a backend's results agree with eager PyTorch."""
