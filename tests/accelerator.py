"""A PrivateUse1 device that can only hold and transfer tensors, and a compiler for it.

Importing this changes the process for good, so only a subprocess may.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from refcompiler.testing import DynamoBackend

_setup_privateuseone_for_python_backend("chip")


def allocate(size, *strides, dtype=None, **others):
    if dtype == torch.float64:
        raise TypeError("the chip has no float64")
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype)
    tensor.memory = torch.empty(size, dtype=dtype)
    return tensor


def transfer(source, target, non_blocking=False):
    vars(target).get("memory", target).copy_(vars(source).get("memory", source))
    return target


torch.library.impl("aten::empty.memory_format", "privateuseone", allocate)
torch.library.impl("aten::empty_strided", "privateuseone", allocate)
torch.library.impl("aten::_copy_from", "privateuseone", transfer)


class Chip(DynamoBackend):
    """Right, except that it computes `tanh` for `gelu`."""

    devices = ("chip",)
    profiles = ("core",)

    def __init__(self):
        super().__init__("chip", None)

    def compile_graph(self, gm, example_inputs, fallbacks):
        for node in gm.graph.nodes:
            if node.target is torch.nn.functional.gelu:
                node.target = torch.tanh
        gm.recompile()

        def run(*args):
            outputs = gm.forward(*pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
            return pytree.tree_map_only(torch.Tensor, lambda x: x.to("chip"), outputs)

        return run
