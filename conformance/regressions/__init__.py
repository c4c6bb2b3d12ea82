"""Cases modelled on public bug reports."""
