"""Tells which dynamic engines must not have kernels compiled for the sizes of a call."""

from torch.fx import Graph

from refcompiler.conversion.library import Library
from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten


def may_specialise(graph: Graph, library: Library) -> bool:
    """It reads the graph, not the network, so that it holds for stored engines too."""
    is_dynamic = bool(symbols.symbols_in(graphs.value(graphs.placeholders(graph))))
    if not is_dynamic or "specialised-groups" not in library.workarounds:
        return True
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    return all(graphs.arguments(node)["groups"] == 1 for node in convolutions)
