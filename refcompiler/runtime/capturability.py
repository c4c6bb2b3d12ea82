"""Decides whether a whole graph, with its PyTorch ops, can be captured as one CUDA graph."""

import torch
from torch.fx import Graph, Node

from refcompiler.ir import fused, graphs, in_place, ops, quantized, symbols
from refcompiler.support import registry
from refcompiler.torch_compat import OpOverload

_COPIES = ops.family("copy _to_copy")
_ADVANCED_INDEXING = ops.family("index index_put _unsafe_index _unsafe_index_put")
# Ops that are often left to PyTorch whole, and are known to be safe.
_COMMON = ops.family(
    """
    adaptive_avg_pool2d batch_norm conv1d conv2d conv3d conv_transpose2d dropout group_norm
    layer_norm log_softmax max_pool2d softmax _int_mm _scaled_mm _weight_int4pack_mm
    """
)


def is_capturable(graph: Graph, device: torch.device) -> bool:
    """Whether every op is known to stay on the GPU, never synchronise and draw no random number."""
    return all(_is_capturable(node, device) for node in graph.nodes)


def _is_capturable(node: Node, device: torch.device) -> bool:
    example, op = graphs.value(node), node.target
    if symbols.depends_on_data(example):
        return False
    if node.op != "get_attr" and any(x.device != device for x in graphs.tensors_in(example)):
        return False
    if not node.op.startswith("call_") or graphs.is_getitem(node) or graphs.GLUE in node.meta:
        return True
    if op in (in_place.WRITE_ROWS, fused.LINEAR_GELU, *quantized.OPS):
        return all(x.device == device for x in graphs.tensors_in(graphs.value(node.args)))
    if not isinstance(op, OpOverload) or graphs.has_effect(node) or op in ops.AS_STRIDED:
        return False
    operands = graphs.tensors_in(graphs.value(node.all_input_nodes))
    # A CPU scalar is passed by value, but any other CPU operand needs a transfer.
    if any(x.device != device and (x.dim() or op in _COPIES) for x in operands):
        return False
    if op in _ADVANCED_INDEXING and any(x.dtype in (torch.bool, torch.uint8) for x in operands[1:]):
        return False  # indexing with a mask calls nonzero, which synchronises
    plain = {torch.Tag.core, torch.Tag.pointwise}.intersection(op.tags) or ops.is_view(op)
    known = op in registry.CONVERTERS or op in _COMMON
    return op.namespace == "aten" and bool(plain or known)
