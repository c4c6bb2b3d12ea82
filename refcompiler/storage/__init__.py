"""Saved modules and the engine cache. docs/file-format.md describes what is written."""
