"""Mixed precision, under Torch-TensorRT's options."""
