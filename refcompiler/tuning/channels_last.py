"""Keeps images channels-last between the engines and the convolutions that PyTorch runs.

cuDNN and TensorRT both convolve in that layout. But TensorRT really carries out a transposition
that pointwise ops part from its inverse, so those ops are rewritten to work channels-last too.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import support
from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings

_TO_LAST, _FROM_LAST = [0, 2, 3, 1], [0, 3, 1, 2]
_CONVOLVE, _PERMUTE = aten.convolution.default, aten.permute.default


def laid_out(operand: torch.Tensor) -> torch.Tensor:
    return operand.contiguous(memory_format=torch.channels_last) if operand.dim() == 4 else operand


def rewrite(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Rewrite around the convolutions that are marked `PLACED`."""
    returned = set(map(graphs.before_views, graph.output_node().all_input_nodes))
    returned.update(graph.output_node().all_input_nodes)
    images: set[Node] = set()  # convolutions, and what is computed from them with no view between
    for node in list(graph.nodes):
        example = graphs.value(node)
        follows = not graphs.is_view(node) and not images.isdisjoint(node.all_input_nodes)
        images.update([node] * (follows or node.target is _CONVOLVE))
        if not torch.is_tensor(example) or example.dim() != 4 or support.refusal(node, settings):
            continue
        is_seen = node in returned or any(support.refusal(user, settings) for user in node.users)
        with graph.inserting_before(node):
            if (new := _rewritten(node, tracer)) is not None:
                if is_seen:  # the caller and PyTorch's other ops get the layout that eager has
                    new = tracer.add(node, aten.clone.default, new)
                    new.meta["val"] = example
                images.update([new] * (node in images))
                node.replace_all_uses_with(new)
            elif node in images and not is_seen:
                with tracer.unguarded():
                    node.meta["val"] = laid_out(example)
    graphs.remove_dead_code(graph)


def _rewritten(node: Node, tracer: SubgraphTracer) -> Node | None:
    op: Any = node.target

    def last(x: Node) -> Node:
        if _is_permutation(x, _FROM_LAST):
            return x.all_input_nodes[0]
        if not torch.is_tensor(graphs.value(x)) or not graphs.value(x).dim():
            return x
        while graphs.value(x).dim() < 4:
            x = tracer.add(node, aten.unsqueeze.default, x, 0)
        known = (user for user in x.users if _is_permutation(user, _TO_LAST) and user < node)
        return next(known, None) or tracer.add(node, _PERMUTE, x, _TO_LAST)

    def placed(*call: Any) -> Node:
        (new := tracer.add(node, *call)).meta[graphs.PLACED] = True
        return new

    operands = node.all_input_nodes
    if op is _CONVOLVE and graphs.PLACED in node.meta:
        x, weight, bias, *rest = graphs.arguments(node).values()
        x = tracer.dense(last(x))
        weight = tracer.constant(node.graph, laid_out(weight.meta[graphs.ATTRIBUTE]))
        result = placed(op, placed(_PERMUTE, x, _FROM_LAST), weight, None, *rest)
        with tracer.unguarded():
            result.meta["val"] = laid_out(graphs.value(node))
        result = placed(_PERMUTE, result, _TO_LAST)
        if bias is not None:  # PyTorch would add it in a kernel of its own
            result = tracer.add(node, aten.add.Tensor, result, bias)
    elif graphs.PLACED in node.meta:
        return None
    elif _is_permutation(node, _TO_LAST) and _is_permutation(operands[0], _FROM_LAST):
        return last(operands[0])
    elif (
        torch.Tag.pointwise in getattr(op, "tags", ())
        and any(_is_permutation(x, _FROM_LAST) for x in operands)
        and not any(x.target is _CONVOLVE and len(x.users) == 1 for x in operands)  # these fuse
    ):
        result = tracer.add(node, op, *map_arg(node.args, last), **map_arg(node.kwargs, last))
    else:
        return None
    return tracer.add(node, _PERMUTE, result, _FROM_LAST)


def _is_permutation(node: Node, order: list[int]) -> bool:
    return node.target is _PERMUTE and node.args[1] == order
