"""Preserves eager's mutation and aliasing, although an engine can only return new tensors.

The epilogue is a small graph that runs in PyTorch after the segments. It copies new values into
mutated inputs, and recreates the outputs that are views of an input or of one another. It does no
arithmetic, so it is not counted as a segment.
"""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.torch_compat import pytree


def split_off(body: Graph, updated: list[int], tracer: SubgraphTracer) -> Graph:
    """Return a functional graph's epilogue, and make `body` return what the epilogue needs.

    A call is then `epilogue(*inputs, *state, *body(*inputs, *state))`.
    """
    tail = Graph()
    inputs = graphs.placeholders(body)
    copies: dict[Node, Any] = {node: graphs.add_placeholder(tail, node) for node in inputs}
    results: dict[Node, Node] = {}

    def result(node: Node) -> Node:
        if node not in results:
            with tail.inserting_after(graphs.placeholders(tail)[-1] if copies or results else None):
                results[node] = graphs.add_placeholder(tail, node)
        return results[node]

    def root(node: Node) -> Node:
        while node not in copies and (parent := tracer.viewed(node)):
            node = parent
        return node

    def view(node: Node) -> Node:
        if node in copies:
            return copies[node]
        parent = tracer.viewed(node)
        if parent is None:
            return result(node)
        copies[node] = tail.node_copy(node, lambda n: view(n) if n is parent else result(n))
        return copies[node]

    outputs, versions = graphs.outputs(body)
    targets = [copies[inputs[index]] for index in updated]
    for target, version in zip(targets, versions, strict=True):
        tail.call_function(aten.copy_.default, (target, result(version)))
    copies.update(zip(versions, targets, strict=True))
    roots = {node: root(node) for node in pytree.tree_leaves(outputs) if isinstance(node, Node)}
    shared = Counter(roots.values())
    aliased = {node for node, base in roots.items() if base in copies or shared[base] > 1}
    tail.output(map_arg(outputs, lambda n: view(n) if n in aliased else result(n)))
    body.output_node().args = (tuple(results),)
    graphs.remove_dead_code(body)
    return tail


def rejoin(body: Graph, tail: Graph) -> None:
    """Undo `split_off`, for a branch or a loop's body. It must write to nothing."""
    output, before = body.output_node(), set(body.nodes)
    with body.inserting_before(output):
        inputs = [*graphs.placeholders(body), *graphs.outputs(body)]
        output.args = (graphs.inline(body, tail, inputs),)
    for node in set(body.nodes) - before:
        node.meta[graphs.GLUE] = True


def unshare_outputs(body: Graph) -> None:
    """Clone each output that lowering left aliasing an input, a constant or another output."""
    output = body.output_node()
    taken: set[Node] = set()
    results = []
    for node in graphs.outputs(body):
        base = node
        while isinstance(base, Node) and graphs.is_view(base):
            base = base.all_input_nodes[0]
        is_tensor = isinstance(graphs.value(node), torch.Tensor)
        if is_tensor and (base.op != "call_function" or base in taken):
            with body.inserting_before(output):
                copy = body.call_function(aten.clone.default, (node,))
            copy.meta.update({"val": graphs.value(node), graphs.GLUE: True})
            node = copy
        taken.add(base)
        results.append(node)
    output.args = (tuple(results),)
