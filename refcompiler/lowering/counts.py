"""Lets engines take the tensors whose size is a count: how many elements `nonzero` or a mask found.

The op that finds a count runs in PyTorch. To the ops after it, a count with an upper bound is one
more dynamic size.
"""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from refcompiler import torch_compat
from refcompiler.ir import graphs, ops, symbols
from refcompiler.torch_compat import OpOverload

# These return no more elements, along any dimension, than their largest operand has.
_SELECTIONS = ops.family(
    """_unique2 argwhere index masked_select nonzero nonzero_numpy slice unique_consecutive
    unique_dim where"""
)
_SQUEEZES = ops.family("squeeze")


def mark(graph: Graph) -> None:
    """Set `COUNTED` on each node whose data-dependent sizes are all earlier, bounded counts."""
    is_bounded: dict[sympy.Basic, bool] = {}
    for node in graph.nodes:
        own = graphs.counts_of(node)
        if own and all(map(is_bounded.get, own)) and not _may_change_rank(node):
            node.meta[graphs.COUNTED] = True
        for x in graphs.tensors_in(graphs.value(node)) if own else ():
            for size in x.shape:
                if (count := symbols.expression(size)) in own - is_bounded.keys():
                    is_bounded[count] = _bound(size, node)


def _bound(count: Any, finder: Node) -> bool:
    """Record the bound that the op which finds a count implies. Returns whether it has any."""
    op = finder.target
    if op in _SELECTIONS or (isinstance(op, OpOverload) and op.name() == "torchvision::nms"):
        operands = graphs.tensors_in(graphs.value(finder.all_input_nodes))
        masks = [x for x in operands[1:] if x.dtype == torch.bool and op is ops.aten.index.Tensor]
        most = max(symbols.most_elements(x) for x in masks or operands)
        if most < symbols.largest(count):
            torch_compat.bound_from_above(count, int(most))
    return 1 <= symbols.largest(count) <= symbols.MAX_SIZE


def _may_change_rank(node: Node) -> bool:
    """Whether a squeeze drops a dimension at a count of 1. Tracing assumes that it does not."""
    if node.target not in _SQUEEZES:
        return False
    given = graphs.value(graphs.arguments(node))
    shape = given["self"].shape
    dims = torch.tensor(given.get("dim", range(len(shape))), device="cpu").flatten().tolist()
    return symbols.depends_on_data([shape[dim] for dim in dims])
