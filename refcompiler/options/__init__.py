"""Validates what users pass in: options, input descriptions, and limits on size."""
