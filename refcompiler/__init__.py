"""A compact PyTorch-to-TensorRT compiler. `refcompiler.testing` holds the suite's harness."""

from refcompiler import autocast, dynamo, partitioning, runtime
from refcompiler.api.comparison import compare_layers
from refcompiler.api.compatibility import Device, dtype, kernels, memory_format
from refcompiler.api.compatibility import logging as logging  # `import *` must not hide Python's
from refcompiler.api.compiling import compile, trace
from refcompiler.api.explanation import explain
from refcompiler.api.extension import converter
from refcompiler.api.mutable import MutableTorchTensorRTModule
from refcompiler.api.profiling import profile
from refcompiler.api.refitting import refit
from refcompiler.api.saving import load, save
from refcompiler.api.standalone import convert_method_to_trt_engine
from refcompiler.errors import RefCompilerError, RefCompilerWarning
from refcompiler.options.inputs import Input
from refcompiler.torch_compile import backend as _backend

__version__ = "0.1.0"

__all__ = [
    "Device",
    "Input",
    "MutableTorchTensorRTModule",
    "RefCompilerError",
    "RefCompilerWarning",
    "autocast",
    "compare_layers",
    "compile",
    "convert_method_to_trt_engine",
    "converter",
    "dtype",
    "dynamo",
    "explain",
    "kernels",
    "load",
    "memory_format",
    "partitioning",
    "profile",
    "refit",
    "runtime",
    "save",
    "trace",
]

_backend.register()
