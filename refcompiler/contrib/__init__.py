"""`torch.compile` backends for runtimes other than TensorRT. They share nothing with the stages."""
