"""Finds the sharing of memory that a graph's ops do not show, before its writes are removed."""

import dataclasses
from collections.abc import Iterator

import sympy
import torch
from torch.fx import Graph, Node

from refcompiler.errors import UnsupportedError
from refcompiler.ir import graphs, memory, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.ir.program import WEIGHT_NAME, WEIGHT_VIEWS
from refcompiler.ir.signature import Signature
from refcompiler.lowering.functionalization import written
from refcompiler.lowering.subgraphs import SubgraphTracer

# These return a view or a copy, depending on their operand's strides.
_VIEW_OR_COPY = ops.family("contiguous flatten ravel reshape reshape_as")
# The strides of these ops' results do not depend on their operands'.
_CONTIGUOUS = ops.family(
    """
    addmm baddbmm bmm embedding linear mm new_empty new_full new_ones new_zeros sym_size
    """
)


def merge_overlapping_weights(graph: Graph, tracer: SubgraphTracer) -> None:
    """Make weights that share memory into views of one tensor, if the model writes to any."""
    weights = {n: x for n in graph.nodes if (x := graphs.constant_of(n)) is not None and n.users}
    targets = {_chain(target, tracer)[-1] for node in graph.nodes for target in written(node)}
    pending = [node for node in weights if node in targets]
    while pending:
        group = [pending.pop()]
        for member in group:  # it grows as we go
            if (x := weights.pop(member, None)) is not None:
                group += [n for n, y in weights.items() if n not in group and memory.overlap(x, y)]
        if len(group) > 1:
            _merge(graph, group, tracer)


def _merge(graph: Graph, group: list[Node], tracer: SubgraphTracer) -> None:
    tensors = [node.meta[graphs.ATTRIBUTE] for node in group]
    if len({x.dtype for x in tensors}) > 1:
        raise UnsupportedError("the model writes to a buffer that another views as another dtype")
    offsets = [offset // x.element_size() for x in tensors for offset in memory.span(x)]
    whole = tensors[0].as_strided([max(offsets) - min(offsets)], [1], min(offsets)).clone()
    with graph.inserting_before(min(group)):
        base = graphs.add_constant(
            graph, whole, tracer.fake_mode.from_tensor(whole, static_shapes=True)
        )
        for node, x in zip(group, tensors, strict=True):
            layout = list(x.shape), list(x.stride()), x.storage_offset() - min(offsets)
            if name := node.meta.get(WEIGHT_NAME):
                base.meta.setdefault(WEIGHT_VIEWS, {})[name] = layout
            view = graph.call_function(aten.as_strided.default, (base, *layout))
            with tracer.examples():
                view.meta["val"] = graphs.value(base).as_strided(*layout)
            node.replace_all_uses_with(view)
    for node in group:
        graph.erase_node(node)


def pin_strides(signature: Signature, graph: Graph, tracer: SubgraphTracer) -> Signature:
    """Require the traced strides of each input whose strides decide what a write changes.

    In `x + x.contiguous().relu_()`, the write reaches `x` only if `x` is contiguous.
    """
    views = list(deciding_views(graph, tracer))
    pending = [node.all_input_nodes[0] for node in views]
    # What was traced as a copy may be a view once a dimension has size 1.
    copied = graphs.value([node.all_input_nodes[0] for node in views if not tracer.viewed(node)])
    sizes = [x for x in symbols.expressions_in(copied) if x.free_symbols <= signature.ranges.keys()]
    guards = dict.fromkeys([*signature.guards, *(sympy.Ne(x, 1) for x in sizes if x.free_symbols)])
    deciding = set()
    while pending:
        if (node := pending.pop()) not in deciding and node.target not in _CONTIGUOUS:
            deciding.add(node)
            pending += node.all_input_nodes
    specs = [
        dataclasses.replace(spec, strides=tuple(map(symbols.expression, example.stride())))
        if node in deciding and isinstance(example := graphs.value(node), torch.Tensor)
        else spec
        for spec, node in zip(signature.specs, graphs.placeholders(graph), strict=True)
    ]
    return dataclasses.replace(signature, specs=tuple(specs), guards=tuple(guards))


def deciding_views(graph: Graph, tracer: SubgraphTracer) -> Iterator[Node]:
    """The view-or-copy nodes with a write on one side of them, and a later read on the other."""
    writes = [(node, target) for node in graph.nodes for target in written(node)]
    for node in filter(_is_view_or_copy, graph.nodes if writes else ()):
        root = _chain(node, tracer)[-1]
        below = _aliases(node, None, tracer)
        above = _aliases(root, node, tracer)
        for write, target in writes:
            others = above if target in below else below if target in above else set()
            outlives_the_call = others is above and root.op != "call_function"
            is_read = any(user > write for other in others for user in other.users)
            if write > node and (is_read or outlives_the_call):
                yield node
                break


def _is_view_or_copy(node: Node) -> bool:
    is_cast = getattr(node.target, "overloadpacket", None) is aten.to
    return node.target in _VIEW_OR_COPY or (
        is_cast and graphs.arguments(node).get("memory_format") is not None
    )


def _parent(node: Node, tracer: SubgraphTracer) -> Node | None:
    """The node whose memory this one shares, or would share given other strides."""
    if targets := written(node):
        return targets[0]
    return node.all_input_nodes[0] if _is_view_or_copy(node) else tracer.viewed(node)


def _chain(node: Node, tracer: SubgraphTracer) -> list[Node]:
    chain = [node]
    while parent := _parent(chain[-1], tracer):
        chain.append(parent)
    return chain


def _aliases(top: Node, stop: Node | None, tracer: SubgraphTracer) -> set[Node]:
    """A node and all that may view it, other than by way of `stop`."""
    found = [top]
    for node in found:  # it grows as we go
        found += [x for x in node.users if x is not stop and _parent(x, tracer) is node]
    return set(found)


def drop_contiguous_markers(graph: Graph) -> None:
    """Remove each `x.reshape_as(x)`, which `export.state` records for an idle `contiguous()`."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape_as.default):
        if node.args[0] is node.args[1]:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
