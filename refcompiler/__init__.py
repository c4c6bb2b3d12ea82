"""A compact PyTorch-to-TensorRT compiler. `refcompiler.testing` holds the suite's harness."""

from refcompiler import backend as _backend
from refcompiler import dynamo, partitioning
from refcompiler.api import compile, trace
from refcompiler.errors import RefCompilerError, RefCompilerWarning
from refcompiler.explanation import explain
from refcompiler.inputs import Input

__version__ = "0.1.0"

__all__ = [
    "Input",
    "RefCompilerError",
    "RefCompilerWarning",
    "compile",
    "dynamo",
    "explain",
    "partitioning",
    "trace",
]

_backend.register()
