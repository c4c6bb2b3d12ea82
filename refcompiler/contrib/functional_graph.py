"""Reduces a Dynamo graph to a functional graph on contiguous tensors, for any runtime to take."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch.fx import Graph, GraphModule, Node

from refcompiler.errors import UnsupportedError
from refcompiler.ir import graphs, ops
from refcompiler.torch_compat import aot_autograd

# Takes contiguous tensors, and returns new contiguous ones.
Kernel = Callable[..., Sequence[torch.Tensor]]


def compile_with(
    build: Callable[[GraphModule], Kernel],
    gm: GraphModule,
    example_inputs: Sequence[Any],
    decompositions: Mapping[Any, Any] | None = None,
) -> Callable[..., Any]:
    """Compile with `build`, which gets functional ATen graphs that take and return only tensors.

    AOTAutograd applies the mutations. Outputs that are views, sizes or constants stay in Python.
    """

    def compiler(aten: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(_around(build, aten))

    return aot_autograd(fw_compiler=compiler, decompositions=decompositions)(gm, example_inputs)


def _around(build: Callable[[GraphModule], Kernel], aten: GraphModule) -> GraphModule:
    """A module equivalent to `aten`: a call to the built kernel, then any views of its results."""
    outer: set[Node] = set()
    computed: dict[Node, None] = {}
    pending = [aten.graph.output_node()]
    while pending:
        node = pending.pop()
        if _computes(node):
            computed[node] = None
        elif node not in outer:
            outer.add(node)
            pending += reversed(node.all_input_nodes)
    if not computed:
        return aten
    inner, reads = _inner(aten, list(computed))
    kernel, layouts = build(inner), [node.meta["val"].dim_order() for node in computed]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = kernel(*(tensor.detach().contiguous() for tensor in tensors))
        return [_laid_out(*pair) for pair in zip(results, layouts, strict=True)]

    graph = Graph()
    copies = {node: graph.node_copy(node) for node in aten.graph.find_nodes(op="placeholder")}
    results = graph.call_function(call, tuple(copies[node] for node in reads))
    for index, node in enumerate(computed):
        copies[node] = graph.call_function(operator.getitem, (results, index))
    for node in aten.graph.nodes:
        if node in outer and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(aten, graph)


def _computes(node: Node) -> bool:
    """Whether a node computes a new tensor, as opposed to a view, a size or an input."""
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return node.op == "call_function" and is_tensor and not graphs.is_view(node)


def _inner(aten: GraphModule, outputs: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
    """The graph that computes `outputs`, and the placeholders of `aten` that it reads."""
    graph, placeholders = Graph(), aten.graph.find_nodes(op="placeholder")
    tensors = [node for node in placeholders if isinstance(node.meta.get("val"), torch.Tensor)]
    copies: dict[Node, Any] = {node: graph.node_copy(node) for node in tensors}
    sizes = {
        str(size): (copies[node], dim)
        for node in tensors
        for dim, size in enumerate(node.meta["val"].shape)
    }
    for node in placeholders:
        if node in copies or not node.users:
            continue
        number = node.meta["val"]
        if str(number) in sizes and not str(number).isdigit():
            copies[node] = graph.call_function(torch.ops.aten.sym_size.int, sizes[str(number)])
            copies[node].meta["val"] = number
        else:  # reading it adds a guard, so Dynamo compiles again for another value
            copies[node] = int(number) if isinstance(number, torch.SymInt) else number
    for node in aten.graph.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target in ops.NEEDS_TRACED_STRIDES:  # `view` may fail on the new strides
            copies[node].target = torch.ops.aten.reshape.default
    graph.output(tuple(copies[node] for node in outputs))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    reads = [node for node in tensors if copies[node].users]
    for node in set(tensors).difference(reads):
        graph.erase_node(copies[node])
    if any(node.target in ops.AS_STRIDED for node in graph.nodes) and not all(
        node.meta["val"].is_contiguous() and node.meta["val"].storage_offset() == 0
        for node in reads
    ):
        raise UnsupportedError("as_strided needs inputs that are contiguous, with no offset")
    return GraphModule(aten, graph), reads


def _laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Give a result eager's strides, on which later views rely."""
    if list(order) == sorted(order) or len(order) != tensor.dim():
        return tensor
    shape, like = tensor.shape, {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(shape, order, **like).copy_(tensor)  # type: ignore[arg-type]
