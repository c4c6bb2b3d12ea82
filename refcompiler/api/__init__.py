"""The public functions, which the top-level package exports."""
