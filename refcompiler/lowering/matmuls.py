"""Merges the linear layers that read one tensor."""

import collections
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, ops, quantized
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings

ALIGNED = 8  # fast kernels read this many elements at a time
_RESHAPES = ops.family("reshape view _unsafe_view")


def merge_siblings(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Make one linear layer of those that read the same input, such as query, key and value.

    TensorRT does this itself, but only for weights that are built into the engine.
    """
    if any(node.target in ops.AS_STRIDED for node in graph.nodes):
        return  # it relies on the traced memory layout
    returned = set(map(graphs.before_views, graph.output_node().all_input_nodes))
    siblings: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=quantized.INT4_LINEAR, sort=True):
        x, packed, scale, offset = node.args
        while x.target in _RESHAPES:  # each layer has made its own rows
            x = x.args[0]
        if not (len(graphs.value(packed)) % ALIGNED or support.refusal(node, settings)):
            widths = (graphs.value(each).shape[1] for each in (packed, scale))
            siblings[(x, *widths, offset is None)].append(node)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default, sort=True):
        x, weight, bias = graphs.arguments(node).values()
        known = [graphs.constant_of(each) for each in (weight, bias) if each is not None]
        if any(each is None for each in known) or support.refusal(node, settings):
            continue
        shape = graphs.value(weight).shape
        has_plain_bias = bias is None or graphs.value(bias).shape == shape[:1]
        if len(shape) == 2 and not shape[0] % ALIGNED and has_plain_bias:
            siblings[x].append(node)
    for parts in (parts for parts in siblings.values() if len(parts) > 1):
        with graph.inserting_before(parts[0]):
            weights = [x if x is None else tracer.constant(graph, x) for x in _joined(parts)]
            first: Any = parts[0]
            whole = tracer.add(first, first.target, first.args[0], *weights)
            whole.meta.update(
                {graphs.STANDS_FOR: 0, graphs.MERGED: [*map(graphs.origin_name, parts)]}
            )
            end = 0
            for node in parts:
                start, end = end, end + graphs.value(node).shape[-1]
                part = tracer.add(node, aten.slice.Tensor, whole, -1, start, end)
                part.meta[graphs.STANDS_FOR] = node.meta.get(graphs.STANDS_FOR, 1)
                if node in returned:  # the caller expects a tensor of its own
                    part = tracer.add(node, aten.clone.default, part)
                    part.meta[graphs.STANDS_FOR] = 0
                node.replace_all_uses_with(part)
    graphs.remove_dead_code(graph)


def _joined(layers: list[Node]) -> list[torch.Tensor | None]:
    """The layers' weights as one tensor; and their biases, if any has one."""
    pairs: Any = [[*map(graphs.constant_of, graphs.arguments(x).values())][1:] for x in layers]
    if layers[0].target is quantized.INT4_LINEAR:
        return [None if each[0] is None else torch.cat(each) for each in zip(*pairs, strict=True)]
    weight = torch.cat([own for own, _ in pairs])
    if all(bias is None for _, bias in pairs):
        return [weight]
    return [weight, torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in pairs])]
