"""What a call means beyond its values: aliasing, mutation, shapes and state."""
