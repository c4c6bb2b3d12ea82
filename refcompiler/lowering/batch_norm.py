"""Folds an inference batch norm into the weights of the convolution before it."""

from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.options.settings import Settings
from refcompiler.torch_compat import FakeTensorMode


def fold_into_convolutions(graph: Graph, fake_mode: FakeTensorMode, settings: Settings) -> None:
    batch_norm = aten._native_batch_norm_legit_no_training.default
    for norm in graph.find_nodes(op="call_function", target=batch_norm):
        conv = norm.args[0]
        if conv.target is not aten.convolution.default or len(conv.users) > 1:
            continue
        if graphs.used_results(norm) != {0}:
            continue
        if support.exclusion(conv, settings) or support.exclusion(norm, settings):
            continue
        if folded := _folded_weights(conv, norm):
            with graph.inserting_before(conv):
                for position, tensor in enumerate(folded, start=1):
                    example = fake_mode.from_tensor(tensor, static_shapes=True)
                    conv.update_arg(position, graphs.add_constant(graph, tensor, example))
            for reader in list(norm.users):
                reader.replace_all_uses_with(conv)
    graphs.remove_dead_code(graph)


def _folded_weights(conv: Node, norm: Node) -> list[torch.Tensor] | None:
    convolution, statistics = graphs.arguments(conv), graphs.arguments(norm)
    nodes = [convolution[name] for name in ("weight", "bias")]
    nodes += [statistics[name] for name in ("running_mean", "running_var", "weight", "bias")]
    if any(node is not None and graphs.constant_of(node) is None for node in nodes):
        return None
    if convolution["transposed"] and convolution["groups"] > 1:
        return None
    values: list[Any] = [node and node.meta[graphs.ATTRIBUTE].float() for node in nodes]
    weight, bias, mean, variance, gain, shift = values
    dtype = graphs.value(conv).dtype
    if dtype == torch.float64:
        return None
    folded = torch.nn.utils.fuse_conv_bn_weights(
        weight,
        bias,
        mean,
        variance,
        statistics["eps"],
        gain,
        shift,
        convolution["transposed"],
    )
    tensors = [tensor.detach().to(dtype) for tensor in folded]
    # A tiny variance can push a weight out of float16's range though every output is within it.
    return tensors if all(tensor.isfinite().all() for tensor in tensors) else None
