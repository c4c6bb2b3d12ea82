"""Correct backends, which the suite must not accuse."""

import torch
from functorch.compile import make_boxed_func

from refcompiler import torch_compat


def core_aten(gm, example_inputs):
    """Runs PyTorch's Core ATen decompositions of each graph, forward and backward."""
    table = dict(torch_compat.core_aten_decompositions())
    # This one is for inference only. It returns the attention weights where the backward pass
    # expects their log-sum-exp, and the suite rightly calls the gradients wrong.
    if torch.is_grad_enabled():
        del table[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    backend = torch_compat.aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        decompositions=table,
    )
    return backend(gm, example_inputs)


def as_captured(gm, example_inputs):
    """Runs Dynamo's graph as it is. Most broken backends are this one, but for their fault."""
    return gm.forward
