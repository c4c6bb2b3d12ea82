"""Merges linear layers that read one tensor, and takes a decoder's weights out of its engines."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, ops
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.support.registry import FLOATS

ALIGNED = 8  # fast kernels read this many elements at a time
_MIN_SHARED = 1 << 12  # elements; a smaller weight is not worth an input
_TAKE_WEIGHTS = ops.family("addmm embedding linear matmul mm")
_ATTENDING = ops.family(
    """
    bmm matmul scaled_dot_product_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu
    """
)


def merge_siblings(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Make one linear layer of those that read the same input, such as query, key and value.

    TensorRT does this itself, but only for weights that are built into the engine.
    """
    if any(node.target in ops.AS_STRIDED for node in graph.nodes):
        return  # it relies on the traced memory layout
    returned = set(map(graphs.before_views, graph.output_node().all_input_nodes))
    siblings: dict[Node, list[Node]] = collections.defaultdict(list)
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
            weights = [tracer.constant(graph, x) for x in _joined(parts)]
            whole = tracer.add(parts[0], aten.linear.default, parts[0].args[0], *weights)
            whole.meta.update(
                {graphs.STANDS_FOR: 0, graphs.MERGED: [*map(graphs.origin_name, parts)]}
            )
            end = 0
            for node in parts:
                start, end = end, end + graphs.value(node).shape[-1]
                part = tracer.add(node, aten.slice.Tensor, whole, -1, start, end)
                if node in returned:  # the caller expects a tensor of its own
                    part = tracer.add(node, aten.clone.default, part)
                    part.meta[graphs.STANDS_FOR] = 0
                node.replace_all_uses_with(part)
    graphs.remove_dead_code(graph)


def _joined(layers: list[Node]) -> list[torch.Tensor]:
    """The layers' weights as one tensor; and their biases, if any has one."""
    pairs: Any = [[*map(graphs.constant_of, graphs.arguments(x).values())][1:] for x in layers]
    weight = torch.cat([own for own, _ in pairs])
    if all(bias is None for _, bias in pairs):
        return [weight]
    return [weight, torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in pairs])]


def is_decoder(graph: Graph) -> bool:
    """Whether it returns or stores a tensor that it also attends to, as a KV cache is."""

    def through_views(node: Node) -> Iterator[Node]:
        yield node
        for user in node.users:
            if graphs.only_rearranges(user):
                yield from through_views(user)

    results = map(graphs.before_views, graph.output_node().all_input_nodes)
    return any(
        user.target in _ATTENDING and view is user.args[1]
        for result in results
        for view in through_views(result)
        for user in view.users
    )


def mark_shared(graph: Graph, tracer: SubgraphTracer) -> None:
    """Mark the large weights of matmuls and embeddings, which engines then take as inputs."""
    for node in graph.find_nodes(op="get_attr"):
        weight = graphs.constant_of(node)
        if weight is None or weight.dim() != 2 or weight.numel() < _MIN_SHARED:
            continue
        is_read_whole = all(user.target in _TAKE_WEIGHTS for user in node.users)
        if is_read_whole and weight.dtype in FLOATS:
            node.meta[graphs.ATTRIBUTE] = weight = weight.contiguous()
            node.meta["val"] = tracer.fake_mode.from_tensor(weight, static_shapes=True)
            node.meta[graphs.SHARED] = True
