"""`torch.compile` backends for runtimes other than TensorRT. They do not use our pipeline."""
