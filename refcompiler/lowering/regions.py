"""Makes explicit the casts that `torch.autocast` regions in the model would perform."""

from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import torch_compat
from refcompiler.errors import ExportError
from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.lowering import subgraphs
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.torch_compat import OpOverload


def apply_autocast(source: Graph, tracer: SubgraphTracer, device: torch.device) -> Graph:
    """A copy of the graph that gives the same dtypes with autocast off."""
    graph = Graph()
    copies: dict[Node, Any] = {}
    key = f"Autocast{device.type.upper()}"
    for node in source.nodes:
        op, dtype = node.target, node.meta.get(graphs.AUTOCAST)
        if dtype is None or not isinstance(op, OpOverload):
            copies[node] = graphs.copy_node(graph, node, copies)
        elif torch_compat.has_kernel(op, key):
            # Each of autocast's policies amounts to casting the operands to the result's dtype.
            wanted = graphs.tensors_in(graphs.value(node))[0].dtype
            _check_dtype(node, wanted, tracer, device)
            operands = {
                operand: _cast(graph, copies[operand], wanted, node, tracer)
                for operand in node.all_input_nodes
            }
            copies[node] = graphs.copy_node(graph, node, operands)
        elif torch_compat.is_composite(op) and (inner := _if_cast_inside(node, tracer, device)):
            inputs = [copies[operand] for operand in node.all_input_nodes]
            copies[node] = graphs.inline(graph, inner, inputs, node)
        else:
            copies[node] = graphs.copy_node(graph, node, copies)
    return graph


def _check_dtype(
    node: Node, recorded: torch.dtype, tracer: SubgraphTracer, device: torch.device
) -> None:
    region = torch.autocast(device.type, node.meta[graphs.AUTOCAST], cache_enabled=False)
    with tracer.unguarded(), region:
        result = subgraphs.call(node)(*graphs.value(node.all_input_nodes))
    if (actual := graphs.tensors_in(result)[0].dtype) != recorded:
        raise ExportError(
            f"{graphs.describe(node)} gives {actual} under autocast, but was exported as "
            f"{recorded}. Export with strict=False, which records autocast's dtypes"
        )


def _cast(
    graph: Graph, operand: Node, dtype: torch.dtype, user: Node, tracer: SubgraphTracer
) -> Node:
    example = graphs.value(operand)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    if dtype not in eligible or getattr(example, "dtype", None) not in set(eligible) - {dtype}:
        return operand
    cast = graph.call_function(aten._to_copy.default, (operand,), {"dtype": dtype})
    with tracer.examples():
        cast.meta["val"] = example.to(dtype)
    return graphs.inherit(cast, user)


def _if_cast_inside(node: Node, tracer: SubgraphTracer, device: torch.device) -> Graph | None:
    """The parts of a composite op, if autocast changes any of them."""
    if subgraphs.is_mutable(node) or graphs.is_view(node):
        return None
    inputs = node.all_input_nodes
    with torch.autocast(device.type, node.meta[graphs.AUTOCAST], cache_enabled=False):
        inner = tracer.trace(subgraphs.call(node), inputs)
    casts = inner.find_nodes(op="call_function", target=aten._to_copy.default)
    return inner if casts else None
