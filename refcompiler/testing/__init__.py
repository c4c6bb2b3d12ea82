"""The harness behind `conformance/` and `bench/`. Public here: what an adapter is written with,
and a tool for testing the compiler's passes."""

from refcompiler.testing.adapters import Adapter, Compiled, DynamoBackend, Placement, Request
from refcompiler.testing.adapters.lowering import lower_graph_testing
from refcompiler.testing.outcomes import Refused

DECIMALS_OF_AGREEMENT = 4

__all__ = [
    "DECIMALS_OF_AGREEMENT",
    "Adapter",
    "Compiled",
    "DynamoBackend",
    "Placement",
    "Refused",
    "Request",
    "lower_graph_testing",
]
