"""Recurrent layers, unrolled over a short sequence of fixed length."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refcompiler.ir import recurrence
from refcompiler.ir.ops import aten
from refcompiler.ir.recurrence import Cell
from refcompiler.lowering.decompositions.table import decomposes


def _unrolled(cell: Cell, x: Tensor, state: Any, weights: list[Any], backwards: bool) -> Any:
    given, steps = F.linear(x, weights[0], weights[2]), {}
    for step in range(len(x))[:: -1 if backwards else 1]:
        state = cell(torch, given[step], F.linear(state[0], weights[1], weights[3]), state)
        state[0] = steps[step] = F.linear(state[0], weights[4]) if weights[4:] else state[0]
    return torch.stack([steps[step] for step in sorted(steps)]), state


def _layers(cell: Cell, *arguments: Any) -> Any:
    if not recurrence.is_unrolled(*arguments):
        raise NotImplementedError("it is too long to unroll")
    return recurrence.stack(torch.cat, functools.partial(_unrolled, cell), *arguments)


def _single(cell: Cell, x: Tensor, state: Any, *weights: Tensor) -> Any:
    state, biases = [state] if isinstance(state, Tensor) else state, [*weights[2:], None, None]
    state = cell(
        torch, F.linear(x, weights[0], biases[0]), F.linear(state[0], weights[1], biases[1]), state
    )
    return state if len(state) > 1 else state[0]


for _name, _cell in recurrence.CELLS.items():
    decomposes(getattr(aten, _name).input)(functools.partial(_layers, _cell))
    decomposes(getattr(aten, f"{_name}_cell").default)(functools.partial(_single, _cell))
