"""The old path of the `refcompiler` entry point, which an editable install may still name."""

from refcompiler.torch_compile.backend import backend

__all__ = ["backend"]
