"""The harness behind `conformance/` and `bench/`, and a tool for testing the compiler's passes."""

from refcompiler.testing.lowering import lower_graph_testing

DECIMALS_OF_AGREEMENT = 4

__all__ = ["DECIMALS_OF_AGREEMENT", "lower_graph_testing"]
