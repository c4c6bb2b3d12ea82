"""Makes each branch and loop body a graph that can be lowered and partitioned like a model."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from refcompiler import support
from refcompiler.ir import control_flow, graphs, symbols
from refcompiler.ir.program import flatten
from refcompiler.lowering import sizes
from refcompiler.options.settings import Settings

REASON = "control flow runs in PyTorch, and calls the segments of its bodies"


def lower(graph: Graph, settings: Settings, passes: Callable[[Graph], Graph]) -> None:
    """Attach each body, after `passes`, to its node as `BODY`. The graph is changed in place."""
    assert settings.device is not None
    calls = [node for node in graph.nodes if node.target in control_flow.FUNCTIONS]
    if not calls:
        return
    sizes.hoist(graph)
    known = graphs.symbol_nodes(graph)
    for call in calls:
        *leading, operands = call.args
        assert isinstance(operands, tuple | list)
        bodies = {
            x: flatten(graphs.from_module(held), settings.device, call.meta.get(graphs.AUTOCAST))
            for x in call.all_input_nodes
            if isinstance(held := x.meta.get(graphs.ATTRIBUTE), GraphModule)
        }
        inner = [node for body in bodies.values() for node in body.nodes]
        if reason := support.exclusion(call, settings) or _obstacle(call, inner, settings):
            call.meta[graphs.PINNED] = reason
            continue
        # An engine needs its weights as constants, and the symbols that its sizes are made of.
        used = symbols.symbols_in(graphs.value(inner))
        extra = [node for symbol, node in known.items() if symbol in used]
        lowered = {}
        for holder, body in bodies.items():
            _rebind(body, operands, extra)
            with graph.inserting_before(call):
                lowered[holder] = graph.create_node("get_attr", "subgraph")
            lowered[holder].meta[graphs.BODY] = passes(body)
        call.args = (
            *(lowered.get(x, x) if isinstance(x, Node) else x for x in leading),
            (*(x for x in operands if graphs.constant_of(x) is None), *extra),
        )
        call.target, call.meta[graphs.PINNED] = control_flow.FUNCTIONS[call.target], REASON
    graphs.remove_dead_code(graph)


def _obstacle(call: Node, inner: list[Node], settings: Settings) -> str | None:
    """Why a call's bodies, whose nodes are `inner`, must run in PyTorch as they are."""
    if settings.torch_executed_modules:
        return "torch_executed_modules is set, and tracing does not record the modules in a body"
    if call.kwargs:
        return f"it has the argument {next(iter(call.kwargs))}"
    needed = [x for x in inner if x.users and x.op in ("placeholder", "call_function")]
    return None if all("val" in x.meta for x in needed) else "its bodies have no traced shapes"


def _rebind(body: Graph, operands: Any, extra: list[Node]) -> None:
    """Make constants of the inputs that are given weights, and add inputs for `extra`."""
    inputs = graphs.placeholders(body)
    with body.inserting_before(next(node for node in body.nodes if node.op != "placeholder")):
        for node in extra:
            graphs.add_placeholder(body, node)
        for node, given in zip(inputs[len(inputs) - len(operands) :], operands, strict=True):
            if (weight := graphs.constant_of(given)) is not None:
                node.replace_all_uses_with(graphs.add_constant(body, weight, graphs.value(given)))
                body.erase_node(node)
