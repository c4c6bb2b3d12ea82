"""First stage: capture a model as a flat ATen graph and the signature of its inputs."""
