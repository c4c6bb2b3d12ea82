"""A compact PyTorch-to-TensorRT compiler. `refcompiler.testing` holds the suite's harness."""

from refcompiler import autocast, dynamo, partitioning
from refcompiler import backend as _backend
from refcompiler.api import compile, trace
from refcompiler.comparison import compare_layers
from refcompiler.errors import RefCompilerError, RefCompilerWarning
from refcompiler.explanation import explain
from refcompiler.extension import converter
from refcompiler.inputs import Input
from refcompiler.refitting import refit
from refcompiler.saving import load, save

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
