"""Gradients. These run with `--training`, or for an adapter that claims `training`."""
