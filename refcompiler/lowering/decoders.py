"""Recognises a decoder by its KV cache, and finds the tensors that its engines must not copy."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from refcompiler.ir import graphs, in_place, ops
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.support.registry import FLOATS

_MIN_SHARED = 1 << 12  # elements; a smaller weight is not worth an input
_TAKE_WEIGHTS = ops.family("addmm embedding linear matmul mm")
_WRITES = ops.family("index_put slice_scatter")
_ATTENDING = ops.family(
    """
    bmm matmul scaled_dot_product_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu
    """
)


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


def cache_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that are written in place, or that a decoder attends to."""
    attending = (node for node in graph.nodes if node.target in _ATTENDING)
    operands: list[Any] = [graphs.before_views(x) for node in attending for x in node.args[1:3]]
    operands += [x.args[0] for x in operands if x.target in _WRITES]
    attended = set(operands if is_decoder(graph) else ())
    inputs = enumerate(graphs.placeholders(graph))
    return [i for i, x in inputs if x in attended or in_place.written_dim(x) is not None]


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
