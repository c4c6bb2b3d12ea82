"""Latency, compile time and memory of a PyTorch compiler backend. Run with `pytest bench/`."""
