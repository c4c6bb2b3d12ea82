"""Inserts the casts that an autocast `Plan` calls for, avoiding redundant ones."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.autocast.planning import Choice, Plan, floats_in
from refcompiler.ir import graphs
from refcompiler.ir.functional import FunctionalGraph
from refcompiler.ir.ops import aten
from refcompiler.ir.precision_report import PrecisionReport, Row
from refcompiler.lowering import subgraphs
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.support import registry

_CASTS = {aten._to_copy.default, aten.to.dtype}


def apply(
    functional: FunctionalGraph, plan: Plan, tracer: SubgraphTracer
) -> tuple[FunctionalGraph, PrecisionReport]:
    """Return a copy of the graph with the casts inserted, and a report of each node's dtype."""
    caster = _Caster(tracer)
    choices = _sparing_views(plan, tracer)
    rows: dict[str, Row] = {}
    for node in functional.graph.nodes:
        if node.op == "output":
            break
        copy = caster.add(node, choices.get(node))
        if node in choices:
            dtype = (floats_in([copy]) or floats_in(copy.all_input_nodes))[0].dtype
            # Earlier passes may have split an exported node into several. The report has one row
            # for them, with the dtype of the last, which computes the result.
            name, choice = graphs.origin_name(node), choices[node]
            work = choice.multiply_adds + (rows[name].multiply_adds if name in rows else 0)
            rows[name] = Row(
                name, graphs.op_name(node), graphs.place(node), dtype, choice.reason, work
            )
    results, updates = graphs.outputs(functional.graph)
    restored = caster.restored
    caster.graph.output(
        (
            map_arg(results, restored if plan.keeps_output_dtypes else caster.copies.__getitem__),
            map_arg(updates, restored),
        )
    )
    graphs.remove_dead_code(caster.graph)
    state = [tensor.clone() for tensor in functional.state]
    return dataclasses.replace(functional, graph=caster.graph, state=state), PrecisionReport(
        plan.low, [*rows.values()], plan.notes
    )


def _sparing_views(plan: Plan, tracer: SubgraphTracer) -> dict[Node, Choice]:
    """The plan's choices, without those that would round a view whose users need full precision."""
    choices = dict(plan.choices)

    def needs_full_precision(user: Node) -> bool:
        if graphs.is_getitem(user):
            return all(map(needs_full_precision, user.users))
        return choices[user].dtype != plan.low if user in choices else user.op != "output"

    for node in reversed(plan.lowered):
        if tracer.viewed(node) and all(map(needs_full_precision, node.users)):
            del choices[node]
    return choices


class _Caster:
    """Copies nodes into a new graph, casting their operands and updating their example values."""

    def __init__(self, tracer: SubgraphTracer) -> None:
        self.tracer = tracer
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}
        self._examples: dict[Hashable, Any] = {}

    def add(self, node: Node, choice: Choice | None) -> Node:
        given = {source: self.copies[source] for source in node.all_input_nodes}
        dtypes = {x.dtype for x in floats_in(given.values())}
        if graphs.is_getitem(node):
            operands = given
        elif choice is not None and choice.dtype is None:
            operands = {source: self.restored(source, node) for source in given}
        elif choice is not None or len(dtypes) > 1:
            dtype = torch.float32 if choice is None or choice.dtype is None else choice.dtype
            operands = {source: self._cast(copy, dtype, node) for source, copy in given.items()}
        else:
            operands = given
        self.copies[node] = copy = self.graph.node_copy(node, operands.__getitem__)
        before, after = (
            [x.dtype for x in floats_in(side)] for side in (operands.keys(), operands.values())
        )
        if before != after:
            copy.meta["val"] = self._new_example(copy, after[0])
        return copy

    def restored(self, node: Node, user: Node | None = None) -> Node:
        """A node's copy, in the dtype that the node has in eager."""
        example = graphs.value(node)
        if not isinstance(example, torch.Tensor):
            return self.copies[node]
        return self._cast(self.copies[node], example.dtype, user or node)

    def _cast(self, node: Node, dtype: torch.dtype, user: Node) -> Node:
        example = graphs.value(node)
        if getattr(example, "dtype", None) not in registry.FLOATS or example.dtype == dtype:
            return node
        if node.target in _CASTS and example.dtype == torch.float32:
            narrow = graphs.value(node.all_input_nodes[0])
            if (narrow.dtype, narrow.device) == (dtype, example.device):
                return node.all_input_nodes[0]  # widening and narrowing again changes nothing
        if (node, dtype) not in self._casts:
            cast = self.graph.call_function(aten._to_copy.default, (node,), {"dtype": dtype})
            cast.meta["val"] = self._retyped(example, dtype)
            self._casts[node, dtype] = graphs.inherit(cast, user)
        return self._casts[node, dtype]

    def _new_example(self, node: Node, dtype: torch.dtype) -> Any:
        example = graphs.value(node)
        if graphs.is_getitem(node):
            return graphs.value(node.args[0])[node.args[1]]
        if isinstance(example, torch.Tensor):
            follows = example.dtype in registry.FLOATS and not graphs.sets_its_dtype(node)
            return self._retyped(example, dtype) if follows else example
        # Some results of an op with several, such as a norm's statistics, stay in float32.
        key = subgraphs.signature(node)
        if key not in self._examples:
            with self.tracer.unguarded():
                self._examples[key] = subgraphs.call(node)(*graphs.value(node.all_input_nodes))
        return self._examples[key]

    def _retyped(self, example: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with self.tracer.unguarded():
            return torch.empty_like(example, dtype=dtype)
