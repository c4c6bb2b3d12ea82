"""An alias of the `refcompiler` entry point, for editable installs that name this module."""

from refcompiler.torch_compile.backend import backend

__all__ = ["backend"]
