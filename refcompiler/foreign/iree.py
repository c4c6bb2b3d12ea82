"""The old path of the `refcompiler_iree` entry point, which an editable install may still name."""

from refcompiler.contrib.iree import backend

__all__ = ["backend"]
