"""Lowers `as_strided`, which depends on memory layout. A TensorRT network has no such notion."""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings

_READS = (aten.as_strided.default, aten.as_strided_copy.default)


def resolve(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Replace `as_strided` with a gather if the layout is known; else pin its views to PyTorch."""
    nodes = [
        node for node in graph.nodes if node.target in (*_READS, aten.as_strided_scatter.default)
    ]
    for node in reversed(nodes):
        view: Any = node.all_input_nodes[0]
        root = tracer.root(view)
        if (
            node.target in _READS
            and _is_laid_out(root, node)
            and not support.exclusion(node, settings)
        ):
            given = graphs.arguments(node)
            offset = given["storage_offset"]
            start = graphs.value(view).storage_offset() if offset is None else offset
            read = functools.partial(_gather, given["size"], given["stride"], start)
            with graph.inserting_before(node):
                parts = tracer.trace(read, [root])
                node.replace_all_uses_with(graphs.inline(graph, parts, [root], node))
            graph.erase_node(node)
            continue
        node.meta[graphs.OBSTACLE] = "it depends on memory whose layout is known only at run time"
        # An engine keeps the order of a result's dimensions in memory, but not its gaps.
        while view and (tracer.viewed(view) or _has_gaps(view, tracer)):
            view.meta[graphs.PINNED] = "as_strided reads the memory behind it"
            view = tracer.viewed(view) or next(iter(view.all_input_nodes), None)


def _has_gaps(node: Node, tracer: SubgraphTracer) -> bool:
    """Whether the graph computes a tensor that does not fill its memory, as `empty_strided` may."""
    x = graphs.value(node)
    if node.op != "call_function" or not torch.is_tensor(x) or symbols.depends_on_data(x):
        return False
    with tracer.unguarded():
        return bool(x.untyped_storage().nbytes() > x.numel() * x.itemsize)


def _is_laid_out(root: Node, reader: Node) -> bool:
    """Whether `root` is a dense, static-shaped tensor that the graph computes itself."""
    example = graphs.value(root)
    return (
        root.op == "call_function"
        and isinstance(example, torch.Tensor)
        and len(reader.all_input_nodes) == 1
        and not symbols.symbols_in(example)
        and example.untyped_storage().nbytes() == example.nbytes
    )


def _gather(size: list[int], stride: list[int], start: int, x: torch.Tensor) -> torch.Tensor:
    memory = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).flatten()
    offsets = torch.full((), start, device=x.device)
    for length, step in zip(size, stride, strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(length, device=x.device) * step
    return aten.index(memory, [offsets])
