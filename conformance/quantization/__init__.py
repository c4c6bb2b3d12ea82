"""Quantised models: INT8, FP8 and INT4, in each form that PyTorch has for them."""
