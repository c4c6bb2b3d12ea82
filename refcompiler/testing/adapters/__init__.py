"""Adapters give the suites one interface to every compiler backend.

An adapter imports its compiler, which may not be installed, so `load` imports it only on demand.
"""

from refcompiler.testing.adapters.base import (
    EXPORT,
    TORCH_COMPILE,
    Adapter,
    Compiled,
    Eager,
    Placement,
    Request,
)
from refcompiler.testing.adapters.dynamo import DynamoBackend, marking_dynamic
from refcompiler.testing.adapters.exporting import ExportBackend
from refcompiler.testing.adapters.loading import ENTRY_POINTS, load

__all__ = [
    "ENTRY_POINTS",
    "EXPORT",
    "TORCH_COMPILE",
    "Adapter",
    "Compiled",
    "DynamoBackend",
    "Eager",
    "ExportBackend",
    "Placement",
    "Request",
    "load",
    "marking_dynamic",
]
