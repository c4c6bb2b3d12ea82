"""What a PyTorch compiler backend costs. Run it with `pytest bench/`."""
