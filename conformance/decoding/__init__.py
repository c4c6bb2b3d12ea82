"""Generating text: caches of keys and values, and heads that share them."""
