"""Backends as another team might write them: idle, unusual but right, or with one plain fault."""

import os

import torch
from torch.utils import _pytree as pytree

from refcompiler.testing import Adapter, Compiled, DynamoBackend, Placement, stage


def forward(gm, example_inputs):
    return gm.forward


class ReportsSegments(DynamoBackend):
    """The pattern in docs/backends.md."""

    reports_segments = True

    def __init__(self):
        super().__init__("segments", forward)


class KernelPerOp(Adapter):
    name, doors, reports_segments = "per-op", ("export",), True

    def compile(self, request):
        graph = torch.export.export(request.module, request.args, request.kwargs).graph
        ops = [node.target.name() for node in graph.nodes if node.op == "call_function"]
        return Compiled(request.module, lambda: Placement(1, [{op} for op in ops], {}))


class CopiesOut(Adapter):
    """It returns fresh buffers, as most runtimes do, and it ignores `alpha`."""

    name, doors, devices = "copies-out", ("export",), ("cpu",)

    def compile(self, request):
        module = torch.export.export(request.module, request.args, request.kwargs).module()
        for node in module.graph.nodes:
            node.kwargs = {name: x for name, x in node.kwargs.items() if name != "alpha"}
        module.recompile()
        return Compiled(
            lambda *args: pytree.tree_map_only(torch.Tensor, torch.clone, module(*args))
        )


class DiesWhileLinking(Adapter):
    name = "dies"

    def compile(self, request):
        with stage("link"):
            os._exit(3)
