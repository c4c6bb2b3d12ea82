"""Constant folding: runs at compile time every op that depends on no input."""

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.ir import graphs, ops, quantized, symbols
from refcompiler.torch_compat import FakeTensorMode, OpOverload

# An op is folded only if its result has at most this many more elements than its operands. A larger
# result is cheaper to compute at run time than to store.
_MAX_GROWTH = 1 << 20

# Besides pointwise ops, these accept a CPU operand beside GPU ones.
_MIX_DEVICES = ops.family("copy fill index index_put index_fill masked_fill where")


def fold_constants(graph: Graph) -> None:
    """Fold in place, and remove dead code."""
    _replace_empty_tensors(graph)
    graphs.remove_dead_code(graph)
    for node in list(graph.nodes):
        if node.users and _is_foldable(node):
            operands = node.all_input_nodes
            args, kwargs = map_arg((node.args, node.kwargs), graphs.constant_of)
            result = node.target(*args, **kwargs)
            if node.target in ops.UNINITIALISED:
                result.zero_()  # or an engine would store whatever this process left in memory
            for reader in [node] if isinstance(result, torch.Tensor) else list(node.users):
                tensor = result if reader is node else result[reader.args[1]]
                with graph.inserting_before(node):
                    constant = graphs.add_constant(graph, tensor, graphs.value(reader))
                reader.replace_all_uses_with(constant)
                if reader is not node:
                    graph.erase_node(reader)
            graph.erase_node(node)
            for operand in operands:
                if not operand.users:
                    del operand.meta[graphs.ATTRIBUTE]  # frees each intermediate as we go
                    graph.erase_node(operand)


def move_constants(graph: Graph, fake_mode: FakeTensorMode) -> None:
    """Move CPU scalars and indices of GPU ops to the GPU: an engine cannot mix devices."""
    for node in graph.nodes:
        op, result = node.target, graphs.value(node)
        if not isinstance(op, OpOverload) or not isinstance(result, torch.Tensor):
            continue
        if torch.Tag.pointwise not in op.tags and op not in _MIX_DEVICES:
            continue
        for operand in node.all_input_nodes:
            constant = graphs.constant_of(operand)
            if constant is not None and constant.is_cpu and not result.is_cpu:
                moved = constant.to(result.device)
                example = fake_mode.from_tensor(moved, static_shapes=True)
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graphs.add_constant(graph, moved, example))


def drop_unused_random_ops(graph: Graph) -> None:
    """Remove random ops if no result of any is read, as with LayerDrop in eval mode.

    If one is read they all stay, so that it draws the same numbers as in eager.
    """
    draws = [node for node in graph.nodes if graphs.is_random(node)]
    if not any(node.users for node in draws):
        for node in draws:
            graph.erase_node(node)


def _replace_empty_tensors(graph: Graph) -> None:
    """Replace each tensor that has a static shape and no elements with a constant."""
    for node in graph.nodes:
        example = graphs.value(node)
        if node.op == "get_attr" or not node.users or not isinstance(example, torch.Tensor):
            continue
        if (
            example.layout == torch.strided
            and not symbols.symbols_in(example)
            and not example.numel()
        ):
            empty = torch.empty(example.shape, dtype=example.dtype, device=example.device)
            with graph.inserting_before(min(node.users)):
                node.replace_all_uses_with(graphs.add_constant(graph, empty, example))


def _is_foldable(node: Node) -> bool:
    # Only ATen is known to be free of side effects.
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    operands = [graphs.constant_of(operand) for operand in node.all_input_nodes]
    if any(operand is None for operand in operands) or graphs.has_effect(node):
        return False
    example = graphs.value(node)
    if not (isinstance(example, torch.Tensor) or graphs.used_results(node)):
        return False
    if symbols.symbols_in(example):
        return False
    if node.target in ops.UNINITIALISED and graphs.PINNED in node.meta:
        return False  # `as_strided` may need its gaps, which a stored constant loses
    if node.target in quantized.FAKE_QUANTIZE or _expands_weight(node, operands):
        return False
    sizes = [sum(t.numel() for t in graphs.tensors_in(side)) for side in (example, operands)]
    return bool(sizes[0] <= sizes[1] + _MAX_GROWTH)


def _expands_weight(node: Node, operands: list[torch.Tensor | None]) -> bool:
    """Whether it reads a quantised weight, and neither rearranges nor summarises it.

    Even a result of the weight's size counts: unpacking one makes several such results.
    """
    size = sum(x.nbytes for x in graphs.tensors_in(list(filter(quantized.is_weight, operands))))
    made = sum(x.nbytes for x in graphs.tensors_in(graphs.value(node))) if size else 0
    return made > size or (made == size > 0 and not graphs.only_rearranges(node))
