"""Gives a request's ranges to `torch.export`, and checks sizes against what it assumed."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from refcompiler.ir import symbols
from refcompiler.testing.adapters.base import Request
from refcompiler.testing.cases import Dynamic
from refcompiler.torch_compat import pytree


def examples_of(request: Request) -> tuple[list[Any], Any]:
    """The flattened arguments to export with, and their `dynamic_shapes`."""
    leaves = pytree.tree_leaves((request.args, request.kwargs))
    specs = request.dynamic_specs()
    ranges = {
        index: {dim: size for dim, size in enumerate(spec.shape) if isinstance(size, Dynamic)}
        for index, spec in specs.items()
    }
    # Export takes a size of 1 as fixed. All the arguments grow, so that tied sizes stay equal.
    has_one = any(size.opt < 2 for dims in ranges.values() for size in dims.values())
    shapes: Any = torch.export.ShapesCollection()
    for index, dims in ranges.items():
        if has_one:
            leaves[index] = specs[index].draw("max", torch.Generator(), leaves[index].device)
        # Unlike a named `Dim`, `AUTO` lets the model tie sizes together and guard on them.
        # A range of 1 to 2 is widened, since export would fix it at 2.
        shapes[leaves[index]] = {
            dim: torch.export.Dim.AUTO(min=size.min, max=max(size.max, 3))
            for dim, size in dims.items()
        }
    return leaves, shapes if specs else None


class Assumptions:
    """What tracing took to be true of the inputs' sizes. For other sizes the graph may be wrong."""

    def __init__(self, traced: Sequence[torch.Tensor]) -> None:
        sizes: list[Any] = [size for tensor in traced for size in tensor.shape]
        self._sizes = [symbols.expression(size) for size in sizes]
        self._guards = [
            shape_env.replace(guard.expr)
            for shape_env in {x.node.shape_env for x in sizes if isinstance(x, torch.SymInt)}
            for guard in shape_env.guards
        ]

    def check(self, tensors: Sequence[torch.Tensor]) -> dict[sympy.Basic, sympy.Integer]:
        """Returns the value of each symbol, or raises if an assumption is false."""
        given = [sympy.Integer(size) for tensor in tensors for size in tensor.shape]
        pairs = list(zip(self._sizes, given, strict=True))
        values = {traced: size for traced, size in pairs if traced.is_Symbol}
        # Export traces each size as 2 or more, yet lets its program take 1.
        raised = {symbol: max(size, sympy.Integer(2)) for symbol, size in values.items()}
        shapes = [list(tensor.shape) for tensor in tensors]
        for traced, size in pairs:
            if (expected := traced.xreplace(values)).is_Integer and expected != size:
                raise ValueError(f"it fixed a size at {traced}, but the shapes are {shapes}")
        for guard in self._guards:
            points = (values, raised) if isinstance(guard, sympy.Ne) else (values,)
            is_false = all(guard.xreplace(point) is sympy.false for point in points)
            if is_false and not symbols.only_excludes_one(guard):
                raise ValueError(f"it assumed {guard}, but the shapes are {shapes}")
        return values
