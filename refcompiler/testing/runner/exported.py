"""Gives an `ExportedProgram` the form of a case's model, and its ranges the form of arguments."""

import copy
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from refcompiler.errors import OptionError, first_line
from refcompiler.ir import graphs, symbols
from refcompiler.testing.cases import Guarded, Random
from refcompiler.torch_compat import pytree

# A program's own bound can be far more than the float64 reference has memory for.
_LARGEST_SIZE = 1024


def read(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise OptionError(f"{path} is not a whole .pt2 file from torch.export.save")
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:
            raise OptionError(f"torch.export cannot load {path}: {first_line(error)}") from error


def _module_of(program: ExportedProgram, check_guards: bool) -> Any:
    """A module with weights of its own. Copying the program instead can rename its inputs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch uses a name that it deprecates
        return copy.deepcopy(program.module(check_guards=check_guards))


class Unlifted(nn.Module):
    """A copy of a program, without the input checks that a backend would be asked to compile."""

    def __init__(self, program: ExportedProgram, device: torch.device) -> None:
        super().__init__()
        self.program = _module_of(move_to_device_pass(program, device), check_guards=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.program.forward(*args, **kwargs)  # its hooks check the inputs too

    def train(self, mode: bool = True) -> "Unlifted":
        return self  # export has fixed the mode, and its module raises


class Resized(Random):
    """An example, cut or repeated to each shape, so that its values stay valid."""

    example: torch.Tensor

    def __init__(self, example: torch.Tensor, *shape: int | Guarded) -> None:
        # An adapter that draws its own examples must not draw an index that is out of range.
        within = None if example.is_floating_point() or not example.numel() else _span(example)
        super().__init__(*shape, dtype=example.dtype, within=within)
        self.__dict__.update(example=example)

    def draw(self, point: str, generator: torch.Generator, device: torch.device) -> torch.Tensor:
        values = self.example.detach().to(device, copy=True)
        for dim, size in enumerate(self.shape_at(point)):
            if size != values.shape[dim]:
                positions = torch.arange(size, device=device) % values.shape[dim]
                values = values.index_select(dim, positions)
        return values


def _span(example: torch.Tensor) -> tuple[int, int]:
    return int(example.min()), int(example.max()) + 1


def ranged_inputs(program: ExportedProgram) -> Any:
    """The example (args, kwargs), with each dynamic dimension's range. None if all are fixed."""
    leaves, nesting = pytree.tree_flatten(program.example_inputs)
    kinds = (spec.kind for spec in program.graph_signature.input_specs)
    nodes = zip(graphs.placeholders(program.graph), kinds, strict=True)
    traced = [graphs.value(node) for node, kind in nodes if kind is InputKind.USER_INPUT]
    shapes = [[symbols.expression(size) for size in getattr(x, "shape", ())] for x in traced]
    given = {}
    for leaf, shape in zip(leaves, shapes, strict=True):
        for dim, size in enumerate(shape):
            if form := symbols.linear_form(size):
                given[form[0]] = (leaf.shape[dim] - form[2]) // form[1]
    if not given:
        return None

    def inputs(low: dict[Any, int], high: dict[Any, int]) -> Any:
        def dimension(size: Any) -> int | Guarded:
            sizes = [int(symbols.evaluate(size, point)) for point in (low, given, high)]
            return sizes[1] if sizes[0] == sizes[2] else Guarded(*sizes)

        specs = [
            Resized(leaf, *map(dimension, shape)) if shape else leaf
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        return pytree.tree_unflatten(specs, nesting)

    checked = _module_of(program, check_guards=True)

    def runs_at(point: dict[Any, int]) -> bool:
        def draw(spec: Resized) -> torch.Tensor:
            return spec.draw("min", torch.default_generator, spec.example.device)

        args, kwargs = pytree.tree_map_only(Resized, draw, inputs(point, given))
        try:
            checked(*args, **kwargs)
        except Exception:
            return False
        return True

    low, high = {}, {}
    for symbol, size in given.items():
        bounds = program.range_constraints[symbol]
        most = bounds.upper if bounds.upper <= symbols.MAX_SIZE else 2 * size
        low[symbol] = min(max(int(bounds.lower), 1), size)
        high[symbol] = min(int(most), max(_LARGEST_SIZE, 2 * size))
    return inputs(*(_nearest(end, given, runs_at) for end in (low, high)))


def _nearest(
    end: dict[Any, int], given: dict[Any, int], runs_at: Callable[[dict[Any, int]], bool]
) -> dict[Any, int]:
    """The sizes at one end of the ranges, or nearer the example's if the program rejects those."""
    if runs_at(end):
        return end
    point = dict(given)
    for symbol, goal in end.items():
        near = range(goal, given[symbol], 1 if goal < given[symbol] else -1)[:16]
        point[symbol] = next((n for n in near if runs_at({**point, symbol: n})), given[symbol])
    return point
