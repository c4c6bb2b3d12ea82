"""Moves groups of nodes into child modules.

torch.fx's `split_module` is as fast (0.6 s for 3,000 ops, against 0.7 s), but its result does not
fit. It passes weights to a child as arguments, where an engine needs them as constants. It also
puts every node in some child, where size arithmetic and the global partitioner's PyTorch ops must
stay in the parent.
"""

import graphlib
import heapq
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from refcompiler.ir import graphs, symbols
from refcompiler.partitioning.grouping import Dependencies


def outline(
    source: Graph,
    groups: Sequence[Sequence[Node]],
    waits: Dependencies,
    name: Callable[[int, Sequence[Node]], str],
) -> GraphModule:
    """A module that calls one child per group, named by its place in the order of execution."""
    symbol_nodes = graphs.symbol_nodes(source)
    group_of = {node: group for group in groups for node in group}
    parent = Graph()
    copies: dict[Node, Any] = {}
    count = 0
    for node in _schedule(source, group_of, waits):
        if node not in group_of:
            copies[node] = parent.node_copy(node, copies.__getitem__)
            continue
        child, inputs, results = _extract(group_of[node], symbol_nodes)
        call = parent.create_node(
            "call_module", name(count, group_of[node]), tuple(copies[n] for n in inputs)
        )
        call.meta.update({graphs.ATTRIBUTE: child, graphs.GROUP: tuple(group_of[node])})
        count += 1
        for index, result in enumerate(results):
            copies[result] = parent.call_function(operator.getitem, (call, index))
            if "val" in result.meta:
                copies[result].meta["val"] = result.meta["val"]
    for node in reversed(parent.nodes):
        if not node.users and (node.op == "get_attr" or graphs.GLUE in node.meta):
            node.meta.clear()  # a graph remembers its erased nodes, and would keep their weights
            parent.erase_node(node)
    return graphs.to_module(parent)


def alone(group: Sequence[Node]) -> Graph:
    """The graph that a group would have as a child."""
    return _extract(group, graphs.symbol_nodes(group[0].graph))[0].graph


def _schedule(
    source: Graph, group_of: Mapping[Node, Sequence[Node]], waits: Dependencies
) -> list[Node]:
    """Each ungrouped node and each group's first node, in nearly their original order."""
    nodes = list(source.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    unit = {node: position[group_of.get(node, [node])[0]] for node in nodes}
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for node in nodes:
        earlier = {unit[n] for n in (*node.all_input_nodes, *waits.get(node, ()))}
        order.add(unit[node], *earlier - {unit[node]})
    order.prepare()
    ready: list[int] = []
    scheduled = []
    while order.is_active():
        for index in order.get_ready():
            heapq.heappush(ready, index)
        scheduled.append(heapq.heappop(ready))
        order.done(scheduled[-1])
    return [nodes[index] for index in scheduled]


def _extract(
    group: Sequence[Node], symbol_nodes: Mapping[Any, Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    members = set(group)
    outside = list(
        dict.fromkeys(n for node in group for n in node.all_input_nodes if n not in members)
    )
    held = [node for node in outside if node.op == "get_attr" and graphs.SHARED not in node.meta]
    inputs = [node for node in outside if node.op != "get_attr" or graphs.SHARED in node.meta]
    # An engine reads symbolic sizes from its inputs' shapes. Any others become extra inputs.
    shown = set(symbols.expressions_in(graphs.value(inputs)))
    needed = symbols.symbols_in(graphs.value([*inputs, *group]))
    if any(graphs.COUNTED not in node.meta and graphs.counts_of(node) for node in group):
        needed -= symbols.counts_in(graphs.value(list(group)))  # no engine: it may find them itself
    wanted = [node for symbol, node in symbol_nodes.items() if symbol in needed - shown]
    inputs += [node for node in wanted if node not in members]
    graph = Graph()
    copies = {node: graphs.add_placeholder(graph, node) for node in inputs}
    for node in [*held, *group]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [node for node in group if graphs.SYMBOL in node.meta or node.users.keys() - members]
    graph.output(tuple(copies[node] for node in results))
    return graphs.to_module(graph), inputs, results
