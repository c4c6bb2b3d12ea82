"""Torch-TensorRT's two-step API: `dynamo.trace`, then `dynamo.compile`."""

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from refcompiler.api import compiling
from refcompiler.api.compiling import trace

__all__ = ["compile", "trace"]


def compile(exported_program: ExportedProgram, inputs: Any = None, **options: Any) -> nn.Module:
    """`refcompiler.compile` on the export path."""
    return compiling.compile(exported_program, options.pop("ir", "dynamo"), inputs, **options)
