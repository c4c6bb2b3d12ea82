"""Computes complex numbers as pairs of real tensors, since TensorRT has no complex dtype.

Ops that pass complex tensors to one another are rewritten together or not at all. Splitting and
joining the parts around an op such as an FFT would cost more than it gains.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler import support
from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering import folding
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.torch_compat import OpOverload, pytree


class Pair(NamedTuple):
    real: Any
    imag: Any


def _multiply(x: Pair, y: Pair) -> Pair:
    return Pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _add(sign: int, x: Pair, y: Pair, alpha: Pair) -> Pair:
    y = y if alpha == (1, 0) else _multiply(y, alpha)
    return Pair(*map(operator.add if sign > 0 else operator.sub, x, y))


def _divide(x: Pair, y: Pair, *_: Any) -> Pair:
    """By a real number. As in eager, an infinity in one part makes the other NaN."""
    return Pair((x.real + x.imag * 0) / y.real, (x.imag - x.real * 0) / y.real)


def _polar(length: Tensor, angle: Tensor) -> Pair:
    return Pair(length * angle.cos(), length * angle.sin())


def _exp(x: Pair) -> Pair:
    real, imag = _polar(x.real.exp(), x.imag)
    return Pair(real, torch.where(x.imag == 0, x.imag, imag))  # infinity times 0 would be NaN


def _interleave(x: Pair) -> Tensor:
    """`view_as_real`, with the dimensions in the same order in memory."""
    order = sorted(range(x.real.dim()), key=lambda dim: -symbols.hint(x.real.stride(dim)))
    if order == sorted(order):
        return torch.stack(x, -1)
    joined = torch.stack([part.permute(order) for part in x], -1)
    return joined.permute(*map(order.index, sorted(order)), -1)


# Each rule gets the op's arguments in schema order, with every tensor and number as a `Pair`.
_RULES: dict[OpOverload, Any] = {
    op: rule
    for names, rule in {
        "view_as_complex": lambda x: Pair(x.real.select(-1, 0), x.real.select(-1, 1)),
        "view_as_real": _interleave,
        "complex": lambda x, y: Pair(*torch.broadcast_tensors(x.real, y.real)),
        "polar": lambda x, y: _polar(x.real, y.real),
        "real": lambda x: x.real,
        "imag": lambda x: x.imag,
        "conj _conj conj_physical _conj_physical": lambda x: Pair(x.real, -x.imag),
        "to _to_copy type_as": lambda x, *_: x,
        "add": functools.partial(_add, 1),
        "sub": functools.partial(_add, -1),
        "rsub": lambda x, y, alpha: _add(-1, y, x, alpha),
        "mul": _multiply,
        "div": _divide,
        "exp": _exp,
        "abs": lambda x: torch.hypot(*x),
    }.items()
    for op in ops.family(names)
}
_DIVISIONS = ops.family("div")
# These treat the two parts alike, so the op itself is applied to each.
_ON_EACH_PART = ops.family(
    """
    _unsafe_view alias cat chunk clone contiguous copy detach embedding expand expand_as flatten
    flip gather index index_put index_select mean movedim mT narrow neg numpy_T permute repeat
    repeat_interleave reshape reshape_as resolve_conj resolve_neg roll select select_scatter slice
    slice_scatter split split_with_sizes squeeze stack sum t tile transpose unbind unflatten
    unsqueeze view view_as
    """
) | {aten.where.self}
_DATA = ("self", "tensors", "other", "src", "values", "weight")  # the arguments that they move


def lower(graph: Graph, tracer: SubgraphTracer, settings: Settings) -> None:
    """Rewrite in place. Each op that stays complex is told which op is the obstacle."""
    if not any(map(_is_complex, graph.nodes)):
        return
    folding.fold_constants(graph)  # a table may be made with any op
    rewriter = _Rewriter(graph, tracer)
    for group in list(_groups(graph)):
        calls = [node for node in group if node.op == "call_function"]
        obstacle = next(filter(None, (_obstacle(node, settings) for node in calls)), None)
        for node in calls:
            if obstacle:
                node.meta[graphs.PINNED] = support.exclusion(node, settings) or obstacle
            else:
                rewriter.rewrite(node)
    rewriter.join_outputs()
    graphs.remove_dead_code(graph)


def _is_complex(node: Node) -> bool:
    return any(x.is_complex() for x in graphs.tensors_in(graphs.value(node)))


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """The sets of nodes that complex results link. An input or a weight links none."""
    seen: set[Node] = set()
    for first in graph.nodes:
        if first not in seen and any(map(_is_complex, [first, *first.all_input_nodes])):
            group = [first]
            seen.add(first)
            for node in group:  # it grows as we go
                if node.op == "call_function":
                    linked = [*filter(_is_complex, node.all_input_nodes)]
                    linked += node.users if _is_complex(node) else []
                    group += (x for x in linked if x not in seen)
                    seen.update(linked)
            yield sorted(group)


def _obstacle(node: Node, settings: Settings) -> str | None:
    """Why a node cannot be computed on pairs, if it cannot."""
    if graphs.is_getitem(node) or graphs.is_size(node):
        return None
    if support.exclusion(node, settings) or not _has_rule(node):
        return f"its complex numbers pass through {graphs.op_name(node)}, which needs them whole"
    computed = [x for x in (node, *node.all_input_nodes) if x.op != "get_attr"]
    for x in graphs.tensors_in(graphs.value(computed)):
        if x.dtype == torch.complex128 and not settings.truncate_double:
            return "TensorRT has no float64; truncate_double computes complex128 in float32"
    return None


def _has_rule(node: Node) -> bool:
    if node.target not in _RULES and node.target not in _ON_EACH_PART:
        return False
    given, results = graphs.value(graphs.arguments(node)), graphs.tensors_in(graphs.value(node))
    operands = graphs.tensors_in(list(given.values()))
    if any(x.layout != torch.strided or x.dtype == torch.complex32 for x in operands + results):
        return False
    if node.target in _ON_EACH_PART:
        moved = pytree.tree_leaves([given[name] for name in _DATA if name in given])
        dtypes = {getattr(x, "dtype", None) for x in moved + results}
        return len(dtypes) == 1 and not graphs.sets_its_dtype(node)
    if node.target in _DIVISIONS:
        divisor = given["other"]
        if isinstance(divisor, complex) or (isinstance(divisor, Tensor) and divisor.is_complex()):
            return False
    is_number = results[0].is_complex() or results[0].is_floating_point()
    return is_number and operands[0].device == results[0].device


class _Rewriter:
    def __init__(self, graph: Graph, tracer: SubgraphTracer) -> None:
        self.graph, self.tracer = graph, tracer
        self.pairs: dict[Node, Pair] = {}  # the nodes for the parts of each complex node

    def rewrite(self, node: Node) -> None:
        sources = {x: self._parts(x) for x in node.all_input_nodes if _is_complex(x)}
        with self.graph.inserting_before(node):
            if node.target in _RULES:
                result = self._apply_rule(node, sources)
            else:
                result = Pair(*(self._on_part(node, sources, part) for part in range(2)))
        if _is_complex(node):
            self.pairs[node] = result
        else:
            node.replace_all_uses_with(result.real if isinstance(result, Pair) else result)

    def join_outputs(self) -> None:
        output = self.graph.output_node()
        for node in filter(self.pairs.__contains__, output.all_input_nodes):
            with self.graph.inserting_before(output):
                joined = self.graph.call_function(aten.complex.default, tuple(self.pairs[node]))
            joined.meta.update({"val": graphs.value(node), graphs.GLUE: True})
            output.replace_input_with(node, joined)

    def _on_part(self, node: Node, sources: dict[Node, Pair], part: int) -> Node:
        def real(x: Tensor) -> Tensor:
            with self.tracer.unguarded():
                return x.new_empty_strided(x.shape, x.stride(), dtype=x.dtype.to_real())

        copy = self.graph.node_copy(node, lambda x: sources[x][part] if x in sources else x)
        copy.meta["val"] = pytree.tree_map_only(Tensor, real, graphs.value(node))
        return copy

    def _apply_rule(self, node: Node, sources: dict[Node, Pair]) -> Any:
        dtype = graphs.value(node).dtype.to_real()
        inputs = [part for x in node.all_input_nodes for part in sources.get(x, [x])]

        def paired(x: Any) -> Any:
            if isinstance(x, Pair):
                return Pair(x.real.to(dtype), x.imag.to(dtype))
            if isinstance(x, Tensor):
                return Pair(x.to(dtype), torch.zeros_like(x, dtype=dtype))
            return Pair(x.real, x.imag) if isinstance(x, complex) else Pair(x, 0)

        def run(*values: Any) -> Any:
            each = iter(values)
            known = {
                x: Pair(next(each), next(each)) if x in sources else next(each)
                for x in node.all_input_nodes
            }
            given = map_arg(list(graphs.arguments(node).values()), known.__getitem__)
            result = _RULES[node.target](*map(paired, given))  # type: ignore[index]
            return tuple(result) if isinstance(result, Pair) else result

        with self.tracer.unguarded():  # no rule depends on a size
            parts = self.tracer.trace(run, inputs)
        result = graphs.inline(self.graph, parts, inputs, node)
        return result if isinstance(result, Node) else Pair(*result)

    def _parts(self, node: Node) -> Pair:
        """An input is split in PyTorch, ahead of all segments, and a weight at compile time."""
        if node not in self.pairs:
            first = next(x for x in self.graph.nodes if x > node and x.op != "placeholder")
            with self.graph.inserting_before(first):
                plain = self._glue(aten.resolve_conj.default, node)
                real = self._glue(aten.real.default, plain)
                self.pairs[node] = Pair(real, self._glue(aten.imag.default, plain))
        return self.pairs[node]

    def _glue(self, op: OpOverload, source: Node) -> Node:
        node = self.graph.call_function(op, (source,))
        with self.tracer.unguarded():
            node.meta.update({"val": op(graphs.value(source)), graphs.GLUE: True})
        return node
