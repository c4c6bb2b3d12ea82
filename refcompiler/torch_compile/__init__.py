"""The `torch.compile` frontend: it builds each Dynamo graph on its first call."""
