"""Writes a segment (a subgraph that TensorRT can run) as a TensorRT network, and builds it.

Importing this package registers the converters. It does not load TensorRT.
"""

import importlib
import pkgutil

from refcompiler.conversion import converters

for _family in pkgutil.iter_modules(converters.__path__):
    importlib.import_module(f"{converters.__name__}.{_family.name}")
