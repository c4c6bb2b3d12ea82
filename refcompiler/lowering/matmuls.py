"""Merges the linear layers that read one tensor."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import support
from refcompiler.ir import graphs, ops, quantized
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings

ALIGNED = 8  # fast kernels read this many elements at a time
# A layer's arguments that have an entry for each output, and the dimension that those lie along.
_PER_OUTPUT: dict[Any, dict[str, int]] = {
    aten.linear.default: {"weight": 0, "bias": 0},
    quantized.LINEAR: {"weight": 0, "weight_scale": 1, "bias": 0},
    quantized.INT4_LINEAR: {"packed": 0, "scale": 0, "offset": 0},
}


def merge_siblings(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Make one linear layer of those that read the same input, such as query, key and value.

    TensorRT does this itself, but only for weights that are built into the engine.
    """
    if any(node.target in ops.AS_STRIDED for node in graph.nodes):
        return  # it relies on the traced memory layout
    returned = set(map(graphs.before_views, graph.output_node().all_input_nodes))
    same = _first_with_same_value(graph)  # each quantised layer rounds and reshapes its own input
    siblings: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        if (weights := _weights(node)) and not support.refusal(node, settings):
            given = {k: x for k, x in graphs.arguments(node).items() if k not in ("bias", *weights)}
            kinds = [(x.dtype, x.shape[1:]) for k, x in weights.items() if k != "bias"]
            siblings[node.target, repr((map_arg(given, same.__getitem__), kinds))].append(node)
    for parts in (parts for parts in siblings.values() if len(parts) > 1):
        with graph.inserting_before(parts[0]):
            first: Any = parts[0]
            joined = {name: tracer.constant(graph, x) for name, x in _joined(parts)}
            whole = tracer.add(first, first.target, *(graphs.arguments(first) | joined).values())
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


def _first_with_same_value(graph: Graph) -> dict[Node, Node]:
    """For each node, the first that applies the same ops to the same values."""
    same, seen = dict[Node, Node](), dict[Hashable, Node]()
    for node in graph.nodes:
        key: Hashable = node
        if (constant := graphs.constant_of(node)) is not None and constant.numel() == 1:
            key = constant.dtype, constant.device, repr(constant.tolist())
        elif graphs.is_size(node):
            key = repr(graphs.value(node))
        elif getattr(node.target, "namespace", "") == "aten" and not graphs.has_effect(node):
            key = node.target, repr(map_arg((node.args, node.kwargs), same.__getitem__))
        same[node] = seen.setdefault(key, node)
    return same


def _weights(node: Any) -> dict[str, torch.Tensor] | None:
    """A layer's constants by name, each with a row for each output. None if it cannot be merged."""
    if (dims := _PER_OUTPUT.get(node.target)) is None:
        return None
    given, weight = graphs.arguments(node), graphs.constant_of(node.args[1])
    found: Any = {k: graphs.constant_of(given[k]) for k in dims if given[k] is not None}
    if weight is None or weight.dim() != 2 or any(x is None for x in found.values()):
        return None
    if len(weight) % ALIGNED or ("bias" in found and found["bias"].shape != weight.shape[:1]):
        return None
    rows = {name: x.movedim(dims[name], 0) for name, x in found.items()}
    return {name: x.expand(len(weight), *x.shape[1:]) for name, x in rows.items()}


def _joined(layers: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each constant of the merged layer. A layer that has no bias gets zeros."""
    weights: Any = list(map(_weights, layers))
    for name, dim in _PER_OUTPUT[layers[0].target].items():
        if known := [own[name] for own in weights if name in own]:
            zeros = (known[0].new_zeros(len(graphs.value(x.args[1]))) for x in layers)
            parts = [own.get(name, zero) for own, zero in zip(weights, zeros, strict=True)]
            yield name, torch.cat(parts).movedim(0, dim)
