"""Chooses the range of each symbolic size that engines are built for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refcompiler.errors import OptionError
from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten
from refcompiler.ir.signature import InputSpec, holds
from refcompiler.ir.symbols import Range
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import sympy_functions

_SEARCH_STEPS = 1024


def hints_of(examples: Iterable[Any]) -> dict[sympy.Symbol, int]:
    """The value that each symbol had in the example inputs."""
    found = {}
    for example in examples:
        for size in getattr(example, "shape", [example]):
            if isinstance(size, symbols.SYMBOLIC):
                known = size.node.shape_env.backed_var_to_val
                found.update({symbol: int(known[symbol]) for symbol in size.node.expr.free_symbols})
    return found


def headroom(size: int) -> int:
    """An upper bound for a size that has none: a power of two, at least twice the example."""
    bound = max(16, 1 << (2 * size - 1).bit_length())
    return min(bound, symbols.MAX_SIZE) if size <= symbols.MAX_SIZE else bound


def requested(specs: Sequence[InputSpec], given: Sequence[Any]) -> dict[sympy.Symbol, Range]:
    """The range that the caller's `Input`s give each symbol; the intersection if several do."""
    found: dict[sympy.Symbol, Range] = {}
    for spec, example in zip(specs, given, strict=True):
        if not isinstance(example, Input) or len(example.opt_shape) != len(spec.sizes):
            continue
        asked = zip(example.min_shape, example.opt_shape, example.max_shape, strict=True)
        for size, (low, opt, high) in zip(spec.sizes, asked, strict=True):
            if low != high and (form := symbols.linear_form(size)):
                own = solved(form, Range(low, opt, high))
                found[form[0]] = clamp(found.get(form[0], own), own.min, own.max)
    return found


def solved(form: tuple[sympy.Symbol, int, int], size: Range) -> Range:
    """The range of a symbol, from that of a size which is a `linear_form` of it."""
    (_, factor, offset), (low, opt, high) = form, size
    return Range(-((offset - low) // factor), (opt - offset) // factor, (high - offset) // factor)


def check_dynamic(specs: Sequence[InputSpec], given: Sequence[Any]) -> None:
    """Raise if an `Input` gives a range to a size that the program fixes."""
    for spec, example in zip(specs, given, strict=True):
        if isinstance(example, Input) and len(example.opt_shape) == len(spec.sizes):
            asked = zip(spec.sizes, example.min_shape, example.max_shape, strict=True)
            for dim, (size, low, high) in enumerate(asked):
                if low != high and not size.free_symbols:
                    raise OptionError(
                        f"{spec.place(dim)} is given the range {low} to {high}, "
                        f"but the exported program fixes it at {size}"
                    )


def clamp(bounds: Range, low: Any, high: Any) -> Range:
    low, high = int(max(bounds.min, low)), int(min(bounds.max, high))
    if low > high:
        raise OptionError(
            f"the size range {bounds.min} to {bounds.max} lies outside what the model allows"
        )
    return Range(low, min(max(bounds.opt, low), high), high)


def extract_guards(graph: Graph, shape_env: ShapeEnv | None) -> list[sympy.Basic]:
    """The conditions on input sizes that tracing assumed. Their assert nodes are removed."""
    if shape_env is None:
        return []
    guards = [guard.expr for guard in shape_env.guards]
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition = graphs.value(node.args[0])
        if condition is not None and not symbols.depends_on_data(condition):
            guards.append(symbols.expression(condition))
            graph.erase_node(node)
    known = symbols.symbols_in(graphs.value(graphs.placeholders(graph)))
    guards = [shape_env.replace(guard) for guard in guards]
    return [guard for guard in dict.fromkeys(guards) if set() < guard.free_symbols <= known]


def allow_ones(guards: Iterable[sympy.Basic], graph: Graph) -> list[sympy.Basic]:
    """Relax the guards that exist only because PyTorch traces dynamic sizes as at least 2.

    Such a graph holds for a size of 1 too, unless it squeezes that dimension, or slices it by
    more than it then has.
    """
    kept = []
    for guard in guards:
        if symbols.only_excludes_one(guard):
            continue
        if isinstance(guard, sympy.Ne):
            guard |= guard.xreplace({s: sympy_functions.Max(s, 2) for s in guard.free_symbols})
        kept.append(guard)
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            given = graphs.value(graphs.arguments(node))
            shape, dims = given["self"].shape, given.get("dim")
            dims = range(len(shape)) if dims is None else [dims] if type(dims) is int else dims
            sizes = [shape[dim] for dim in dims] if shape else []
            if not symbols.depends_on_data(sizes):
                kept += [sympy.Ne(size, 1) for size in symbols.expressions_in(sizes)]
        elif node.target is aten.slice.Tensor:
            kept += _sizes_too_short_for(node)
    return [guard for guard in kept if guard.free_symbols]


def _sizes_too_short_for(node: Node) -> list[sympy.Basic]:
    """Guards against a size of 0 or 1, where that clamps a slice that was traced unclamped."""
    x, dim, *bounds = graphs.value(list(graphs.arguments(node).values()))
    size = symbols.expression(x.shape[dim])
    if size.is_Integer or symbols.depends_on_data([x, bounds]):
        return []

    def is_wrong_at(length: int) -> bool:
        numbers = [
            None if n is None else symbols.expression(n).xreplace({size: sympy.Integer(length)})
            for n in (graphs.value(node).shape[dim], *bounds)
        ]
        traced, *parts = numbers
        is_known = all(n is None or n.is_Integer for n in numbers)
        return is_known and traced != len(range(length)[slice(*parts)])

    # PyTorch declares each size positive, so SymPy would simplify `size != 0` to True.
    return [sympy.Ne(size, length, evaluate=False) for length in (0, 1) if is_wrong_at(length)]


def buildable(
    ranges: symbols.Ranges, guards: Sequence[sympy.Basic], hints: Mapping[sympy.Symbol, int]
) -> dict[sympy.Symbol, Range]:
    """Move min, opt and max to the nearest valid shapes: TensorRT checks the network at each."""

    def valid(point: Mapping[sympy.Symbol, int]) -> bool:
        return all(holds(guard, point) for guard in guards)

    def nearest(target: dict[sympy.Symbol, int], start: Mapping[sympy.Symbol, int]) -> Any:
        if valid(target):
            return target
        point = dict(start)
        for symbol, goal in target.items():
            step = 1 if point[symbol] > goal else -1
            near = range(goal, point[symbol], step)
            # Search from the goal back towards the valid start. Steps of 1 satisfy a divisibility
            # guard; coarse steps over the whole gap find a distant bound.
            for size in (*near[:_SEARCH_STEPS], *near[:: len(near) // _SEARCH_STEPS + 1]):
                if valid({**point, symbol: size}):
                    point[symbol] = size
                    break
        return point

    opt = nearest({symbol: bounds.opt for symbol, bounds in ranges.items()}, hints)
    low = nearest({symbol: bounds.min for symbol, bounds in ranges.items()}, opt)
    high = nearest({symbol: bounds.max for symbol, bounds in ranges.items()}, opt)
    return {s: Range(min(low[s], opt[s]), opt[s], max(high[s], opt[s])) for s in ranges}
