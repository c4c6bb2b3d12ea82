"""Varies OpInfo samples along one axis, so that every op meets each layout, size and dtype.

Templates vary the common ops in depth. A sweep varies all ops a little, several to a graph.
"""
