"""`Blueprint`: what a compiled module remembers of its model, so that `refit` can repeat it."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from refcompiler.ir import graphs, quantized, symbols
from refcompiler.ir.ops import aten
from refcompiler.storage.container import digest
from refcompiler.storage.values import typed
from refcompiler.torch_compat import OpOverload

KEY = "blueprint"  # where it is kept, in the `meta` of a compiled module's body

_ASSERTS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
# These change nothing if they keep the shape, and only some ways of exporting record them then:
# `x[:]` is traced if the size has no upper bound, and `export.state` adds the other two.
_VIEWS = (aten.slice.Tensor, aten.reshape_as.default, aten.detach.default)
INCIDENTAL_OPS = frozenset(map(str, _ASSERTS + _VIEWS))  # two exports may differ in their counts


class Step(NamedTuple):
    """One node of the exported graph."""

    name: str
    op: str
    operands: str  # a hash of its arguments, in which a weight counts only by dtype and shape


@dataclasses.dataclass(frozen=True)
class Blueprint:
    steps: list[Step]
    strides: list[list[int]]  # of each of the graph's `sources`, at the traced sizes
    # The node's name, the op and the reason, for all that autocast kept in float32. The precision
    # report will not do: it has one row for a node that was split into several ops.
    kept: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)
    placed: list[int] | None = None  # which of the nodes that could move measured placement moved

    @classmethod
    def of(cls, graph: Graph) -> "Blueprint":
        """Describe an exported graph, before any pass has changed it."""
        return cls(list(_steps(graph)), [strides_of(node) for node in sources(graph)])


def sources(graph: Graph) -> list[Node]:
    """The inputs, then the weights in the order in which they are first read."""
    readers = itertools.filterfalse(_changes_nothing, graph.nodes)
    read = dict.fromkeys(_whole(operand) for node in readers for operand in node.all_input_nodes)
    return graphs.placeholders(graph) + [x for x in read if graphs.constant_of(x) is not None]


def strides_of(node: Node) -> list[int]:
    example = graphs.value(node)
    is_strided = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return list(map(symbols.hint, example.stride())) if is_strided else []


def _steps(graph: Graph) -> Iterator[Step]:
    """The graph's ops, free of all that two exports of one model may name or order differently."""
    numbers = {node: number for number, node in enumerate(graphs.placeholders(graph))}
    names: dict[sympy.Symbol, sympy.Symbol] = {}

    def describe(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return "device" if isinstance(argument, torch.device) else argument
        argument = _whole(argument)
        held = argument.meta.get(graphs.ATTRIBUTE)
        if isinstance(held, GraphModule):
            return [step[1:] for step in _steps(graphs.from_module(held))]
        if isinstance(held, torch.Tensor):
            return held.dtype, list(held.shape)
        if argument in numbers:
            return "node", numbers[argument]
        if graphs.is_size(argument):
            return str(symbols.expression(graphs.value(argument)).xreplace(names))
        return argument.op

    for size in symbols.expressions_in(graphs.value(list(numbers))):
        for symbol in sorted(size.free_symbols - names.keys(), key=str):
            names[symbol] = sympy.Symbol(f"s{len(names)}", integer=True, positive=True)
    for node in graph.nodes:
        is_unread_number = isinstance(graphs.value(node), symbols.SYMBOLIC) and _only_checks(node)
        if node.op not in ("call_function", "output") or node.target in _ASSERTS:
            continue
        if graphs.is_size(node) or is_unread_number or _changes_nothing(node):
            continue
        is_op = isinstance(node.target, OpOverload)
        given = graphs.arguments(node).values() if is_op else (*node.args, node.kwargs)
        if graphs.op_name(node) in quantized.WITH_LITERAL_SCALES:
            given = node.args[:1] + node.args[3:]
        operands = map_aggregate(list(given), describe), node.meta.get(graphs.AUTOCAST)
        numbers[node] = len(numbers)
        yield Step(node.name, graphs.op_name(node), digest(repr(operands).encode())[:8])


def _changes_nothing(node: Node) -> bool:
    return node.target in _VIEWS and symbols.same_shape(*graphs.value([node.args[0], node]))


def _whole(node: Node) -> Node:
    while _changes_nothing(node):
        node = node.all_input_nodes[0]
    return node


def _only_checks(node: Node) -> bool:
    return all(user.target in _ASSERTS for user in node.users)


def encode(blueprint: Blueprint | None) -> Any:
    return blueprint and vars(blueprint)


def decode(record: Mapping[str, Any] | None) -> Blueprint | None:
    if record is None:
        return None
    steps, kept = (
        [Step(*map(typed, words, itertools.repeat(str))) for words in record[key]]
        for key in ("steps", "kept")
    )
    strides = [[typed(stride, int) for stride in each] for each in record["strides"]]
    placed = record.get("placed") and [typed(position, int) for position in record["placed"]]
    return Blueprint(steps, strides, list(kept), placed)
