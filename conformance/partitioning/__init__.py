"""Which ops run in accelerated segments, under Torch-TensorRT's options."""
