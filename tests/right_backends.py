"""A correct backend that computes with other ops than eager. The suite must not accuse it."""

from functorch.compile import make_boxed_func

from refcompiler import torch_compat


def core_aten(gm, example_inputs):
    """Runs PyTorch's Core ATen decompositions of each graph, forward and backward."""
    backend = torch_compat.aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        decompositions=torch_compat.core_aten_decompositions(),
    )
    return backend(gm, example_inputs)
