"""Moves families of ops (attention, linear layers) to PyTorch, for measured placement.

It also rewrites the nodes around them, to avoid copies between the engines and PyTorch's kernels.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings

ATTENTION, LINEAR_LAYERS = "attention", "linear layers"
_MATMULS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
_ATTEND = aten.scaled_dot_product_attention.default
_ALIGNED = 8  # PyTorch's attention kernels read this many elements at a time


def choices(graph: Graph, settings: Settings) -> list[tuple[str, ...]]:
    """Every non-empty subset of the op families that could move to PyTorch, largest first."""
    if any(node.target in ops.AS_STRIDED for node in graph.nodes):
        return []  # as_strided relies on the traced memory layout, which `apply` changes
    present = sorted({family for node in graph.nodes if (family := _family(node, settings))})
    counts = range(len(present), 0, -1)
    return [chosen for count in counts for chosen in itertools.combinations(present, count)]


def families_of(moved: Collection[str]) -> list[str]:
    """The families that `apply` was given, from the names of the ops that it moved."""
    members = {ATTENTION: [_ATTEND], LINEAR_LAYERS: _MATMULS}
    return [family for family, own in members.items() if any(str(op) in moved for op in own)]


def apply(
    source: Graph, families: Collection[str], tracer: SubgraphTracer, settings: Settings
) -> Graph:
    """A copy of the graph, with the nodes for PyTorch marked `PLACED`."""
    graph = graphs.duplicate(source)
    editor = _Editor(graph, tracer)
    for node in graph.nodes:
        if _family(node, settings) in families:
            node.meta[graphs.PLACED] = True
    attentions = graph.find_nodes(op="call_function", target=_ATTEND, sort=True)
    for node in attentions:
        if LINEAR_LAYERS in families:
            editor.merge_projections(node)
        if graphs.PLACED in node.meta:
            editor.make_mask_additive(node)
            for operand in node.args[:3]:
                editor.split_heads_in_place(operand)
    graphs.remove_dead_code(graph)
    for node in list(graph.nodes):
        if graphs.PLACED in node.meta and node.target in _MATMULS:
            editor.make_input_dense(node)
    _place_views(graph)
    return graph


def _family(node: Node, settings: Settings) -> str | None:
    if node.target not in (_ATTEND, *_MATMULS) or support.refusal(node, settings):
        return None
    if node.target is _ATTEND:
        return ATTENTION
    weight = node.args[2 if node.target is aten.addmm.default else 1]
    return None if graphs.constant_of(weight) is None else LINEAR_LAYERS


def _only_rearranges(node: Node) -> bool:
    is_copy = node.target is aten.clone.default and graphs.GLUE not in node.meta
    return is_copy or graphs.is_view(node)


def _origin(node: Any) -> Node:
    while _only_rearranges(node):
        node = node.args[0]
    return node


def _place_views(graph: Graph) -> None:
    """Move the views next to placed nodes to PyTorch too, where they need no copy."""

    def is_placed(node: Node) -> bool:
        return graphs.PLACED in node.meta

    def feeds_attention(user: Node) -> bool:
        return is_placed(user) and (user.target is _ATTEND or user in leading)

    leading: set[Node] = set()
    for node in reversed(graph.nodes):
        if _only_rearranges(node) and all(map(feeds_attention, node.users)):
            leading.add(node)
            node.meta[graphs.PLACED] = True
    for node in list(graph.nodes):
        source = node.args[0] if _only_rearranges(node) else None
        if not isinstance(source, Node):
            continue
        if graphs.is_getitem(node):  # a getitem must run where its op does
            node.meta.pop(graphs.PLACED, None)
            is_wanted = is_placed(source)
        elif node in leading and node.target is aten.clone.default:
            if _is_aligned(graphs.value(source)):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
            continue
        else:
            is_wanted = is_placed(source) and (
                _origin(node).target is _ATTEND or all(map(is_placed, node.users))
            )
        if is_wanted:
            node.meta[graphs.PLACED] = True


def _is_aligned(example: torch.Tensor) -> bool:
    """Whether PyTorch's attention kernels can read a tensor without a copy."""
    starts = [example.storage_offset(), *example.stride()[:-1], *example.shape[-1:]]
    return [*map(symbols.expression, example.stride()[-1:])] == [1] and all(
        symbols.expression(start) % _ALIGNED == 0 for start in starts
    )


class _Editor:
    """Rewrites the nodes around those placed in PyTorch, into forms that run faster there."""

    def __init__(self, graph: Graph, tracer: SubgraphTracer) -> None:
        self.graph, self.tracer = graph, tracer
        self.masks: dict[tuple[Node, torch.dtype], Node] = {}

    def merge_projections(self, attention: Node) -> None:
        """Merge the query, key and value projections of one input into a single matmul."""
        parts = [_origin(operand) for operand in attention.args[:3]]
        parts = [node for node in dict.fromkeys(parts) if _is_projection(node, attention)]
        parts = sorted(node for node in parts if node.args[0] is parts[-1].args[0])
        given = [graphs.arguments(node) for node in parts]
        if len(parts) < 2 or len({each["bias"] is None for each in given}) > 1:
            return
        with self.graph.inserting_before(parts[0]):
            weights = [
                self._constant(torch.cat([each[name].meta[graphs.ATTRIBUTE] for each in given]))
                for name in ("weight", "bias")
                if given[0][name] is not None
            ]
            whole = self._add(parts[0], aten.linear.default, parts[0].args[0], *weights)
            whole.meta[graphs.PLACED], end = True, 0
            for node in parts:
                start, end = end, end + graphs.value(node).shape[-1]
                node.replace_all_uses_with(
                    self._add(node, aten.slice.Tensor, whole, -1, start, end)
                )

    def make_mask_additive(self, attention: Node) -> None:
        """Convert a boolean mask to an additive one once. PyTorch would do it in every layer."""
        mask, query = graphs.arguments(attention)["attn_mask"], graphs.value(attention.args[0])
        if mask is None or graphs.value(mask).dtype != torch.bool:
            return
        if (mask, query.dtype) not in self.masks:
            terms = torch.tensor([0, -math.inf], dtype=query.dtype, device=query.device)
            with self.graph.inserting_before(attention):
                if (known := graphs.constant_of(mask)) is not None:
                    bias = self._constant(torch.where(known, terms[0], terms[1]))
                else:
                    bias = self._add(attention, aten.where.self, mask, *map(self._constant, terms))
            self.masks[mask, query.dtype] = bias
        attention.replace_input_with(mask, self.masks[mask, query.dtype])

    def split_heads_in_place(self, node: Any) -> None:
        """Avoid the copy where `nn.MultiheadAttention` merges batch and heads, then splits them."""
        if node.target is not aten.view.default or node.args[0].target is not aten.transpose.int:
            return
        joined, *dims = node.args[0].args
        if dims != [0, 1] or joined.target is not aten.view.default:
            return
        before, after = graphs.value(joined).shape, graphs.value(node).shape
        if (len(before), len(after)) != (3, 4) or not all(
            map(symbols.same_size, before[::2], after[2:])
        ):
            return
        batch, heads, length, width = node.args[1]
        with self.graph.inserting_before(node):
            shape = [length, batch, heads, width]
            parted = self._add(node, aten.reshape.default, joined.args[0], shape)
            node.replace_all_uses_with(self._add(node, aten.permute.default, parted, [1, 2, 0, 3]))

    def make_input_dense(self, matmul: Node) -> None:
        """Have the engine write a matmul's input contiguously, which saves PyTorch a copy."""
        x: Any = matmul.args[1 if matmul.target is aten.addmm.default else 0]
        with self.tracer.unguarded():
            is_dense = graphs.value(x).is_contiguous()
        if not is_dense and graphs.PLACED not in _origin(x).meta:
            with self.graph.inserting_before(matmul):
                dense = self._add(x, aten.clone.default, x, memory_format=torch.contiguous_format)
            matmul.replace_input_with(x, dense)

    def _add(self, like: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = graphs.inherit(self.graph.call_function(op, args, kwargs), like)
        with self.tracer.unguarded():
            node.meta["val"] = op(*graphs.value(args), **kwargs)
        return node

    def _constant(self, tensor: torch.Tensor) -> Node:
        example = self.tracer.fake_mode.from_tensor(tensor, static_shapes=True)
        return graphs.add_constant(self.graph, tensor, example)


def _is_projection(node: Node, attention: Node) -> bool:
    """Whether it is a placed linear layer that only this attention reads."""
    if node.target is not aten.linear.default or graphs.PLACED not in node.meta:
        return False
    _, weight, bias = graphs.arguments(node).values()
    shape = graphs.value(weight).shape
    if len(shape) != 2 or shape[0] % _ALIGNED:
        return False
    if bias is not None and (
        graphs.constant_of(bias) is None or graphs.value(bias).shape != shape[:1]
    ):
        return False
    readers: Sequence[Node] = list(node.users)
    while readers and all(_only_rearranges(x) or x is attention for x in readers):
        readers = [user for x in readers if x is not attention for user in x.users]
    return not readers
