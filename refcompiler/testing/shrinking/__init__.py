"""Cuts a failing case, or a random graph, down to a script that shows the fault."""
