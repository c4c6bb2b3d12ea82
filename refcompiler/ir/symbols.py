"""Symbolic sizes, as the SymPy expressions that `torch.export` attaches to a graph."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from refcompiler.torch_compat import pytree, sympy_functions

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAX_SIZE = 2**31 - 1  # of one dimension, in TensorRT


class Range(NamedTuple):
    """The minimum, optimum (the size that TensorRT tunes for) and maximum of a dynamic size."""

    min: int
    opt: int
    max: int


Ranges = Mapping[sympy.Symbol, Range]
Profiles = Sequence[Ranges]  # a call uses the first that it fits; the last takes every call


def expression(size: Any) -> sympy.Basic:
    """A plain or symbolic number as SymPy."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def hint(size: int | torch.SymInt) -> int:
    """The value that a size had in the example, read without constraining the size."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def largest(size: int | torch.SymInt) -> float:
    """An upper bound on a size; infinity if the graph has none."""
    if not isinstance(size, torch.SymInt):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound.is_Integer else math.inf


def most_elements(tensor: torch.Tensor) -> float:
    return math.prod(map(largest, tensor.shape))


def can_overflow(size: Any) -> bool:
    """Whether a size, or a symbol in it, can pass `MAX_SIZE`. One with no bound is given one."""
    if not isinstance(size, SYMBOLIC):
        return bool(size > MAX_SIZE)
    parts = [*size.node.expr.free_symbols, *[size.node.expr] * isinstance(size, torch.SymInt)]
    bounds = [size.node.shape_env.bound_sympy(part).upper for part in parts]
    return any(bound.is_Integer and bound > MAX_SIZE for bound in bounds)


def is_empty(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no elements, whatever the input."""
    return any(same_size(size, 0) for size in tensor.shape)


def same_size(left: Any, right: Any) -> bool:
    """Whether two sizes are equal for every input."""
    if type(left) is type(right) is int:  # much faster than through SymPy
        return left == right
    return bool(expression(left) == expression(right))


def same_shape(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dim() == right.dim() and all(map(same_size, left.shape, right.shape))


def expressions_in(values: Any) -> Iterator[sympy.Basic]:
    """The symbolic numbers and tensor sizes in a nest of values."""
    for value in pytree.tree_leaves(values):
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, SYMBOLIC):
                yield size.node.expr


def symbols_in(values: Any) -> set[sympy.Symbol]:
    return {symbol for found in expressions_in(values) for symbol in found.free_symbols}


def depends_on_data(values: Any) -> bool:
    """Whether any size in the values is known only once the graph has run."""
    return any(free_unbacked_symbols(found) for found in expressions_in(values))


def counts_in(values: Any) -> set[sympy.Symbol]:
    """The symbols in the values' sizes that depend on data, such as how many `nonzero` finds."""
    return {symbol for found in expressions_in(values) for symbol in free_unbacked_symbols(found)}


def count_ranges(values: Any) -> dict[sympy.Symbol, Range]:
    """The range that an engine is built for, for each count. It leaves out 0."""
    found = {}
    size: Any
    for value in pytree.tree_leaves(values):
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            for count in sorted(counts_in(size), key=str):
                bounds = size.node.shape_env.bound_sympy(count)
                low, high = int(max(bounds.lower, 1)), int(bounds.upper)
                found[count] = Range(low, math.isqrt(low * high), high)
    return found


def linear_form(size: sympy.Basic) -> tuple[sympy.Symbol, int, int] | None:
    """`(s, a, b)` if the size is `a * s + b`, so that `s` can be recovered from it."""
    offset, term = size.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    if symbol.is_Symbol and factor.is_Integer and offset.is_Integer:
        return symbol, int(factor), int(offset)
    return None


def in_integers(size: sympy.Basic) -> sympy.Basic:
    """Rewrite `int(n * 1.5)` as `3 * n // 2`, where the factor is a small, exact fraction."""

    def rewrite(scaled: sympy.Basic) -> sympy.Basic:
        factor, rest = scaled.as_coeff_Mul()
        top, bottom = float(factor).as_integer_ratio()
        is_short = top > 0 and max(top, bottom) <= 1024
        if is_short and isinstance(rest, sympy_functions.ToFloat) and rest.args[0].is_nonnegative:
            return sympy_functions.FloorDiv(top * rest.args[0], bottom)
        return sympy_functions.TruncToInt(scaled)

    return size.replace(sympy_functions.TruncToInt, rewrite)


def only_excludes_one(guard: sympy.Basic) -> bool:
    """Whether a guard only says that a size is not 1, which PyTorch assumes when it traces."""
    if not isinstance(guard, sympy.Rel):
        return False
    return (guard.canonical.rel_op, guard.canonical.rhs) in {("!=", 1), (">", 1), (">=", 2)} or (
        guard.rel_op == "!=" and 1 in guard.args
    )


def evaluate(size: sympy.Basic, values: Mapping[sympy.Symbol, int]) -> Any:
    return size.xreplace({symbol: sympy.Integer(values[symbol]) for symbol in size.free_symbols})


def profile(sizes: Iterable[Any], ranges: Ranges) -> list[tuple[int, ...]]:
    """The min, opt and max shape of a tensor with these sizes."""
    points = [{symbol: bounds[index] for symbol, bounds in ranges.items()} for index in range(3)]
    columns = [[int(evaluate(expression(size), point)) for point in points] for size in sizes]
    return [tuple(map(pick, columns)) for pick in (min, lambda column: column[1], max)]
