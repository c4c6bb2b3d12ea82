"""A compact PyTorch-to-TensorRT compiler. `refcompiler.testing` holds the suite's harness."""

from refcompiler import autocast, dynamo, partitioning
from refcompiler.api.comparison import compare_layers
from refcompiler.api.compiling import compile, trace
from refcompiler.api.explanation import explain
from refcompiler.api.extension import converter
from refcompiler.api.refitting import refit
from refcompiler.api.saving import load, save
from refcompiler.errors import RefCompilerError, RefCompilerWarning
from refcompiler.options.inputs import Input
from refcompiler.torch_compile import backend as _backend

__version__ = "0.1.0"

__all__ = [
    "Input",
    "RefCompilerError",
    "RefCompilerWarning",
    "autocast",
    "compare_layers",
    "compile",
    "converter",
    "dynamo",
    "explain",
    "load",
    "partitioning",
    "refit",
    "save",
    "trace",
]

_backend.register()
