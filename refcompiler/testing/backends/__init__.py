"""Adapters for other compilers. Each module imports its backend, and so is loaded on demand."""
