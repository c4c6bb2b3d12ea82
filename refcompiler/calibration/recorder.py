"""Runs a graph in PyTorch and reports every intermediate value."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from refcompiler.ir import graphs, ops
from refcompiler.torch_compat import input_nesting, pytree


class Recorder(Interpreter):
    """Calls `observe(node, value)` for each node as it runs. It keeps nothing itself."""

    def __init__(self, graph: Graph, observe: Callable[[Node, Any], None]) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.observe = observe

    def run_node(self, n: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if n.op == "get_attr":
            value = n.meta[graphs.ATTRIBUTE]
        elif n.op == "call_module":
            value = n.meta[graphs.ATTRIBUTE](*args, **kwargs)
        elif n.target in ops.NEEDS_TRACED_STRIDES:
            value = ops.aten.reshape.default(*args)
        else:
            value = super().run_node(n)
        if n.op != "output":
            self.observe(n, value)
        return value


def record(module: GraphModule, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Call a graph module, and return each node's value by the node's name.

    A value is a tensor, a scalar or a tuple of them. Tensors are copied as they are made, so a
    later in-place op does not change the record. The module is `symbolic_trace`'s or `ep.module()`.
    """
    values = {}

    def keep(node: Node, value: Any) -> None:
        if node.op != "get_attr":
            values[node.name] = pytree.tree_map_only(torch.Tensor, torch.clone, value)

    if spec := input_nesting(module):
        inputs = spec.flatten_up_to((args, kwargs))
    else:
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        call.apply_defaults()
        inputs = list(call.args)
    with torch.no_grad():
        Recorder(graphs.from_module(module), keep).run(*inputs)
    return values
