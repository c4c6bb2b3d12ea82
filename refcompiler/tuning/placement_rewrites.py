"""Moves heavy ops (attention, matmuls, convolutions) to PyTorch, for measured placement.

It also rewrites the nodes around them, to avoid copies between the engines and PyTorch's kernels.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import pipeline, support
from refcompiler.ir import graphs, ops, quantized, symbols
from refcompiler.ir.fused import LINEAR_GELU
from refcompiler.ir.ops import aten
from refcompiler.lowering import caches, folding, matmuls
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.tuning import channels_last

_MATMULS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
_QUANTIZED = (quantized.LINEAR, quantized.INT4_LINEAR)
_ATTEND, _CONVOLVE = aten.scaled_dot_product_attention.default, aten.convolution.default


def prepare(c: pipeline.Compilation) -> list[Node]:
    """Give a fork its own graph, and list the nodes in it that could move."""
    c.graph = graphs.duplicate(c.graph)
    if any(node.target in ops.AS_STRIDED for node in c.graph.nodes):
        return []  # as_strided relies on the traced memory layout, which `apply` changes
    matmuls.merge_siblings(c.graph, c.tracer, c.settings)
    return [node for node in c.graph.nodes if _can_move(node, c.settings)]


def apply(c: pipeline.Compilation, nodes: Sequence[Node]) -> bool:
    """Mark these nodes `PLACED`, and their views. Returns whether anything has moved."""
    graph, editor = c.graph, _Editor(c.graph, c.tracer)

    def accepts(write: Node, _: bool) -> bool:
        write.meta[graphs.PLACED] = True  # PyTorch writes in place at any positions
        return not support.exclusion(write, c.settings)

    caches.write_in_place(graph, c.epilogue, accepts)
    for node in nodes:
        node.meta[graphs.PLACED] = True
    for node in nodes:
        if node.target is _ATTEND:
            editor.make_mask_additive(node)
            for operand in node.args[:3]:
                editor.split_heads_in_place(operand)
    graphs.remove_dead_code(graph)
    for node in nodes:
        if node.target in _QUANTIZED:
            editor.make_input_dense(node)
            editor.lay_out_weight(node)
            _place_flattening(node)
        elif node.target in _MATMULS:
            editor.make_input_dense(node)
            if gelu := fused_gelu(node, c.settings.approximate_gelu):
                editor.fuse(node, gelu)
    graphs.remove_dead_code(graph)
    _place_views(graph)
    editor.pass_contiguously(c.settings)
    if any(node.target is _CONVOLVE for node in nodes):
        channels_last.rewrite(graph, c.tracer, c.settings)
        folding.fold_constants(graph)
    return any(graphs.PLACED in node.meta for node in graph.nodes)


def in_pytorch(node: Node, approximate_gelu: bool) -> tuple[Any, list[Any], dict[str, Any]]:
    """The op, arguments and keywords that would run for a node."""
    if fused_gelu(node, approximate_gelu):
        return LINEAR_GELU, list(graphs.arguments(node).values()), {}
    if node.target is quantized.INT4_LINEAR:
        weights: Any = map(graphs.constant_of, node.args[1:])
        operands = [node.args[0], *quantized.for_int4_kernel(*weights)]
        return aten._weight_int4pack_mm.default, operands, {}
    given, keywords = graphs.arguments(node), dict(node.kwargs)
    if node.target is _CONVOLVE:
        if graphs.value(node).dim() == 4:  # see `channels_last`
            given["bias"] = None
    elif node.target is not _ATTEND:
        return node.target, list(node.args), keywords
    keywords = {name: given.pop(name) for name in ("scale", "enable_gqa") if name in given}
    return node.target, list(given.values()), keywords


def fused_gelu(node: Node, approximate: bool) -> Node | None:
    """The GELU that cuBLAS can compute with this node. It has only the tanh form."""
    gelu, *others = node.users or [node]
    if node.target is not aten.linear.default or gelu.target is not aten.gelu.default or others:
        return None
    _, weight, bias = graphs.value(list(graphs.arguments(node).values()))
    is_plain = bias is not None and weight.dim() == 2 and bias.shape == weight.shape[:1]
    is_allowed = approximate or graphs.arguments(gelu)["approximate"] == "tanh"
    return gelu if is_plain and is_allowed else None


def fuses_gelu(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=LINEAR_GELU))


def _can_move(node: Node, settings: Settings) -> bool:
    if node.target not in (_ATTEND, _CONVOLVE, *_MATMULS, *_QUANTIZED):
        return False
    if support.refusal(node, settings):
        return False
    operands = graphs.value(node.all_input_nodes)
    if not all(map(torch.is_tensor, operands)) or symbols.depends_on_data(operands):
        return False
    weight = node.args[2 if node.target is aten.addmm.default else 1]
    return node.target is _ATTEND or (graphs.constant_of(weight) is not None and _has_kernel(node))


def _has_kernel(node: Node) -> bool:
    if node.target is quantized.INT4_LINEAR:
        return quantized.has_int4_kernel(*graphs.value(node.args))
    return node.target is not quantized.LINEAR or quantized.has_kernel(*graphs.value(node.args[:2]))


def _place_flattening(layer: Any) -> None:
    """An engine that flattened an 8-bit layer's input would round it in a kernel of its own."""
    rows = layer.args[0]
    if layer.target is not quantized.LINEAR or not graphs.is_view(rows):
        return
    if graphs.value(rows.args[0]).is_contiguous() and not graphs.is_getitem(rows):
        rows.meta[graphs.PLACED] = True


def _place_views(graph: Graph) -> None:
    """Move the views next to placed nodes to PyTorch too, where they need no copy."""

    def is_placed(node: Node) -> bool:
        return graphs.PLACED in node.meta

    def feeds_attention(user: Node) -> bool:
        return is_placed(user) and (user.target is _ATTEND or user in leading)

    leading: set[Node] = set()
    for node in reversed(graph.nodes):
        if graphs.only_rearranges(node) and all(map(feeds_attention, node.users)):
            leading.add(node)
            node.meta[graphs.PLACED] = True
    for node in list(graph.nodes):
        source = node.args[0] if graphs.only_rearranges(node) else None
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
                graphs.before_views(node).target is _ATTEND or all(map(is_placed, node.users))
            )
        if is_wanted:
            node.meta[graphs.PLACED] = True


def _is_aligned(example: torch.Tensor) -> bool:
    """Whether PyTorch's attention kernels can read a tensor without a copy."""
    starts = [example.storage_offset(), *example.stride()[:-1], *example.shape[-1:]]
    return [*map(symbols.expression, example.stride()[-1:])] == [1] and all(
        symbols.expression(start) % matmuls.ALIGNED == 0 for start in starts
    )


class _Editor:
    """Rewrites the nodes around those placed in PyTorch, into forms that run faster there."""

    def __init__(self, graph: Graph, tracer: SubgraphTracer) -> None:
        self.graph, self.tracer = graph, tracer
        self._constant = functools.partial(tracer.constant, graph)
        self.masks: dict[tuple[Node, torch.dtype], Node] = {}

    def pass_contiguously(self, settings: Settings) -> None:
        """An engine reads contiguous tensors, so what only engines read is written that way."""
        with self.tracer.unguarded():
            for node in self.graph.nodes:
                example, both = graphs.value(node), (node, *node.users)
                if getattr(example, "layout", None) != torch.strided or example.is_contiguous():
                    continue
                if not any(graphs.PLACED in x.meta or support.refusal(x, settings) for x in both):
                    node.meta["val"] = example.contiguous()

    def fuse(self, linear: Node, gelu: Node) -> None:
        with self.graph.inserting_before(gelu):
            node = self.graph.call_function(LINEAR_GELU, tuple(graphs.arguments(linear).values()))
        node.meta.update(linear.meta)
        gelu.replace_all_uses_with(node)

    def lay_out_weight(self, node: Any) -> None:
        """Store a quantised layer's weight as PyTorch's kernel reads it."""
        op, args, _ = in_pytorch(node, False)
        if op is quantized.LINEAR:
            args[1] = args[1].meta[graphs.ATTRIBUTE].contiguous()
            x_scale, weight_scale = map(graphs.constant_of, args[2:4])
            rows = graphs.value(node).shape[0]
            # With a scale for each output, the kernel wants one for each row too.
            is_by_output = weight_scale is not None and weight_scale.numel() > 1
            if is_by_output and x_scale is not None and isinstance(rows, int):
                args[2] = x_scale.expand(rows, 1).contiguous()
        with self.graph.inserting_before(node):
            node.args = tuple(self._constant(x) if torch.is_tensor(x) else x for x in args)
        node.target = op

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
                    bias = self.tracer.add(
                        attention, aten.where.self, mask, *map(self._constant, terms)
                    )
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
            parted = self.tracer.add(node, aten.reshape.default, joined.args[0], shape)
            node.replace_all_uses_with(
                self.tracer.add(node, aten.permute.default, parted, [1, 2, 0, 3])
            )

    def make_input_dense(self, matmul: Node) -> None:
        """Have the engine write a matmul's input contiguously, which saves PyTorch a copy."""
        x: Any = matmul.args[1 if matmul.target is aten.addmm.default else 0]
        if graphs.PLACED not in graphs.before_views(x).meta:
            with self.graph.inserting_before(matmul):
                matmul.replace_input_with(x, self.tracer.dense(x))
