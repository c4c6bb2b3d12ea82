"""Runs a segment in PyTorch for the counts that its engine is not built for, such as 0."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten

Shapes = tuple[tuple[int, ...], ...]  # of each argument; an integer n counts as the shape (n,)


class Bypass:
    """Stands beside the engine of a segment that has a count among its sizes.

    An engine is built for tensors that have elements, and that fit the traced shapes. They do not
    fit after `squeeze()` has met a count of 1.
    """

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        inputs = graphs.value(graphs.placeholders(graph))
        traced = [list(map(symbols.expression, _shape(x))) for x in inputs]
        plan = functools.partial(_plan, graph, traced, symbols.count_ranges(inputs))
        self._plan = functools.lru_cache(maxsize=1024)(plan)
        self._weights: dict[Node, torch.Tensor] = {}  # on the device

    def __call__(self, args: Sequence[Any]) -> list[Any] | None:
        """The segment's results; or None if the engine can compute them."""
        if (empty := self._plan(tuple(map(_shape, args)))) is None:
            return None
        results = graphs.outputs(self._graph)
        needed = set(results)
        for node in reversed(self._graph.nodes):
            if node in needed and node not in empty:
                needed.update(node.all_input_nodes)
        values = dict(zip(graphs.placeholders(self._graph), args, strict=True))
        for node in self._graph.nodes:
            if node in needed and node not in values:
                values[node] = self._compute(node, values, empty.get(node))
        return [values[node] for node in results]

    def _compute(self, node: Node, values: dict[Node, Any], empty: list[int] | None) -> Any:
        if empty is not None:
            return torch.empty(empty, dtype=graphs.value(node).dtype, device=self._device)
        if (weight := graphs.constant_of(node)) is not None:
            if node not in self._weights:
                self._weights[node] = weight.to(self._device)
            return self._weights[node]
        op: Any = aten.reshape.default if node.target in ops.NEEDS_TRACED_STRIDES else node.target
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return op(*args, **kwargs)


def _shape(x: Any) -> tuple[Any, ...]:
    return (x,) if type(x) in (int, torch.SymInt) else tuple(getattr(x, "shape", ()))


def _plan(
    graph: Graph, traced: list[list[Any]], ranges: symbols.Ranges, shapes: Shapes
) -> dict[Node, list[int]] | None:
    """None if the engine takes these shapes. Else the shape of each node known to be empty."""
    pairs = [pair for both in zip(traced, shapes, strict=True) for pair in zip(*both, strict=False)]
    known = {size: given for size, given in pairs if size.is_Symbol}
    if list(map(len, traced)) != list(map(len, shapes)) or any(
        symbols.evaluate(size, known) != given for size, given in pairs
    ):
        return {}

    @functools.cache
    def evaluate(size: Any) -> int:
        return int(symbols.evaluate(size, known))

    empty = {}
    for node in graph.nodes:
        if isinstance(example := graphs.value(node), torch.Tensor):
            shape = [evaluate(symbols.expression(size)) for size in example.shape]
            if 0 in shape:
                empty[node] = shape
    is_in_range = all(low <= known[count] <= high for count, (low, _, high) in ranges.items())
    return None if is_in_range and not empty else empty
