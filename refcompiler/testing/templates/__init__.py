"""Generates cases from templates: short programs, with their alternatives written inline.

docs/templates.md describes the notation.
"""
