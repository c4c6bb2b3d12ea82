"""Says what each quantised layer of a lowered graph stores, and what it computes in."""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from refcompiler.ir import graphs, quantized
from refcompiler.ir.precision_report import short_name

_IN_4_BITS = (quantized.INT4_LINEAR, *quantized.PACKED_MATMULS)


def describe(graph: Graph, in_pytorch: Collection[Node]) -> Iterator[str]:
    """A line for each op at which a quantised weight first meets a value that is not constant."""
    stored = quantized.weights_in(graph)
    for node in graph.nodes:
        if node.target in _IN_4_BITS:
            weight, kind = node.args[0], "int4"
        elif weight := next(filter(stored.__contains__, node.all_input_nodes), None):
            kind = short_name(stored[weight])
        if weight and node.op == "call_function" and node not in stored:
            is_engine = node not in in_pytorch
            name = graphs.module_path(node) or graphs.origin_name(node)
            if others := node.meta.get(graphs.MERGED, [])[1:]:
                name += f", merged with {len(others)} more"
            yield (
                f"{name}: {kind} weights, "
                f"runs in {short_name(_computed_in(node, weight, is_engine))} "
                f"in {'TensorRT' if is_engine else 'PyTorch'}"
            )


def _computed_in(node: Node, weight: Node, is_engine: bool) -> torch.dtype:
    if node.target is not quantized.LINEAR:
        operands = graphs.tensors_in(graphs.value([weight, *node.all_input_nodes]))
        return next((x for x in operands if x.is_floating_point()), operands[0]).dtype
    x, w = graphs.value(node.args[:2])
    if not is_engine:
        return w.dtype if quantized.has_kernel(x, w) else torch.float64
    is_narrow = quantized.engine_multiplies(x, w, graphs.value(node).dtype)
    return w.dtype if is_narrow else torch.float32
