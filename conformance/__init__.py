"""What any PyTorch compiler backend must do. Run it with `pytest conformance/`."""
