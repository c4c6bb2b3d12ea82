"""The export frontend: captures a model as a flat ATen graph and the signature of its inputs."""
