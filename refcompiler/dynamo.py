"""The names of `torch_tensorrt.dynamo`: chiefly `trace`, and then `compile`."""

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from refcompiler import partitioning
from refcompiler.api import compiling
from refcompiler.api.compatibility import conversion, refit_module_weights
from refcompiler.api.compiling import trace
from refcompiler.api.standalone import convert_exported_program_to_serialized_trt_engine

__all__ = [
    "compile",
    "conversion",
    "convert_exported_program_to_serialized_trt_engine",
    "partitioning",
    "refit_module_weights",
    "trace",
]


def compile(exported_program: ExportedProgram, inputs: Any = None, **options: Any) -> nn.Module:
    """`refcompiler.compile` on the export path."""
    return compiling.compile(exported_program, options.pop("ir", "dynamo"), inputs, **options)
