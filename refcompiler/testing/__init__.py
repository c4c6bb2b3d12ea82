"""The harness behind `conformance/` and `bench/`.

It exports the classes needed to write cases, and to write an adapter, which connects a compiler
backend to the suites; and `lower_graph_testing`, for testing the compiler's passes.
"""

from refcompiler.testing.adapters import (
    Adapter,
    Compiled,
    DynamoBackend,
    ExportBackend,
    Placement,
    Request,
)
from refcompiler.testing.adapters.lowering import lower_graph_testing
from refcompiler.testing.cases import Cases, Dynamic, Net, Random
from refcompiler.testing.contracts import Contract
from refcompiler.testing.outcomes import Refused
from refcompiler.testing.progress import stage

DECIMALS_OF_AGREEMENT = 4

__all__ = [
    "DECIMALS_OF_AGREEMENT",
    "Adapter",
    "Cases",
    "Compiled",
    "Contract",
    "Dynamic",
    "DynamoBackend",
    "ExportBackend",
    "Net",
    "Placement",
    "Random",
    "Refused",
    "Request",
    "lower_graph_testing",
    "stage",
]
