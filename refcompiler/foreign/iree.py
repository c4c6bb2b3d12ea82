"""An alias of the `refcompiler_iree` entry point, for editable installs that name this module."""

from refcompiler.contrib.iree import backend

__all__ = ["backend"]
