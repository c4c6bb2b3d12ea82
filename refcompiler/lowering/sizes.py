"""Computes every symbolic size from the graph's inputs, ahead of all tensor work.

No segment then has to return a size, and an engine can derive the ones it needs.
"""

import contextlib
import operator

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer, TraceError

from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten
from refcompiler.support import DATA_DEPENDENT
from refcompiler.torch_compat import PythonReferenceAnalysis, original_expression, sympy_interp


class _Arithmetic(PythonReferenceAnalysis):
    """Divides with `operator.truediv`. The base class makes a SymPy object that FX cannot hold."""

    int_truediv = staticmethod(operator.truediv)


def hoist(graph: Graph) -> None:
    stale = [node for node in graph.nodes if node.op == "call_function" and graphs.is_size(node)]
    before = set(graph.nodes)
    tracer = GraphAppendingTracer(graph)
    with graph.inserting_before(_first(graph)):
        known = {symbol: Proxy(node, tracer) for symbol, node in _read_symbols(graph).items()}
        computed: dict[sympy.Basic, Node | float] = {}
        for node in stale:
            size = symbols.expression(graphs.value(node))
            if not size.free_symbols <= known.keys():
                continue
            if size not in computed:
                try:
                    found = sympy_interp(_Arithmetic, known, symbols.in_integers(size))
                except (TraceError, TypeError):  # then it stays as the model computes it
                    continue
                computed[size] = found.node if isinstance(found, Proxy) else found
            replacement = computed[size]
            if isinstance(replacement, Node):
                replacement.meta["val"] = graphs.value(node)
            node.replace_all_uses_with(replacement)
    for node in stale:
        if not node.users:
            graph.erase_node(node)
    for node in graph.nodes:
        if node not in before:
            node.meta[graphs.GLUE] = True


def hoist_counts(graph: Graph) -> None:
    """Read each count where it is found, and compute from there the sizes that are made of it.

    Reading one off an engine's result would cut the segment in two. These nodes depend on tensors,
    so unlike other size arithmetic they are partitioned, as PyTorch ops.
    """
    unread = {x for n in graph.nodes if graphs.COUNTED in n.meta for x in graphs.counts_of(n)}
    tracer, before = GraphAppendingTracer(graph), set(graph.nodes)
    known = {symbol: Proxy(node, tracer) for symbol, node in graphs.symbol_nodes(graph).items()}
    for node in list(graph.nodes) if unread else ():
        example = graphs.value(node)
        with graph.inserting_before(node.next if node.op != "placeholder" else _first(graph)):
            for dim, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
                if (count := symbols.expression(size)) in unread:
                    unread.remove(count)
                    reader = graph.call_function(aten.sym_size.int, (node, dim))
                    graphs.inherit(reader, node).meta.update({"val": size, graphs.SYMBOL: count})
                    known[count] = Proxy(reader, tracer)
            # If tracing took two counts to be equal, the assertion of that must still read both.
            if node.target is aten.sym_size.int and symbols.depends_on_data(example):
                size = original_expression(example)
                if size.free_symbols <= known.keys():
                    with contextlib.suppress(TraceError, TypeError):
                        found = sympy_interp(_Arithmetic, known, size).node
                        found.meta["val"] = example
                        node.replace_all_uses_with(found)
                        graph.erase_node(node)
    for node in set(graph.nodes) - before:
        node.meta[graphs.PINNED] = DATA_DEPENDENT


def _first(graph: Graph) -> Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def _read_symbols(graph: Graph) -> dict[sympy.Symbol, Node]:
    """Add a node that reads each symbol from the inputs, tagged `SYMBOL` for the partitioner."""
    found: dict[sympy.Symbol, Node] = {}
    for source in graphs.placeholders(graph):
        example = graphs.value(source)
        is_tensor = isinstance(example, torch.Tensor)
        for dim, size in enumerate(example.shape if is_tensor else [example]):
            is_known = isinstance(size, torch.SymInt) and not symbols.depends_on_data(size)
            form = is_known and symbols.linear_form(size.node.expr)
            if form and form[0] not in found:
                symbol, factor, offset = form
                node = (
                    graph.call_function(aten.sym_size.int, (source, dim)) if is_tensor else source
                )
                if (factor, offset) != (1, 0):
                    node = graph.call_function(operator.sub, (node, offset))
                    node = graph.call_function(operator.floordiv, (node, factor))
                    size = (size - offset) // factor
                node.meta.update({"val": size, graphs.SYMBOL: symbol})
                found[symbol] = node
    return found
