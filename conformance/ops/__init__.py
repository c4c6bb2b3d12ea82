"""Single operators and layers."""
