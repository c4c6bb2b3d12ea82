"""The converters, one module per family of ops."""
