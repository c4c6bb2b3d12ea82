"""Finds cases, chooses the backend and device, and runs each case in a worker process."""
