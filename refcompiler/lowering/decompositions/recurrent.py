"""Recurrent layers, unrolled over a short sequence of fixed length."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refcompiler.ir import recurrence
from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes

# One time step: (projected input, projected hidden state, old state) -> new state.
Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(given: Tensor, kept: Tensor, state: list[Tensor]) -> list[Tensor]:
    admit, forget, candidate, emit = (given + kept).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, kept: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, update, _ = (given + kept).sigmoid().chunk(3, -1)
    candidate = (given.chunk(3, -1)[2] + reset * kept.chunk(3, -1)[2]).tanh()
    return [candidate + update * (state[0] - candidate)]


def _layers(
    cell: Cell,
    x: Tensor,
    initial: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if not recurrence.is_unrolled(x, layers, bidirectional, batch_first):
        raise NotImplementedError("it is too long to unroll")
    x, directions = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    initial = [initial] if isinstance(initial, Tensor) else initial
    each, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = weights[index * each : (index + 1) * each]
            biases: Any = own[2:4] if has_biases else [None, None]
            given, state, steps = F.linear(x, own[0], biases[0]), [s[index] for s in initial], {}
            for step in range(len(x))[:: -1 if backwards else 1]:
                state = cell(given[step], F.linear(state[0], own[1], biases[1]), state)
                state[0] = steps[step] = F.linear(state[0], own[-1]) if each % 2 else state[0]
            sequences.append(torch.stack([steps[step] for step in sorted(steps)]))
            finals.append(state)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _single(cell: Cell, x: Tensor, state: Any, *weights: Tensor) -> Any:
    state, biases = [state] if isinstance(state, Tensor) else state, [*weights[2:], None, None]
    state = cell(
        F.linear(x, weights[0], biases[0]), F.linear(state[0], weights[1], biases[1]), state
    )
    return state if len(state) > 1 else state[0]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, kept, _: [(given + kept).tanh()],
    "rnn_relu": lambda given, kept, _: [(given + kept).relu()],
}
for _name, _cell in _CELLS.items():
    decomposes(recurrence.LAYERS[_name])(functools.partial(_layers, _cell))
    decomposes(getattr(aten, f"{_name}_cell").default)(functools.partial(_single, _cell))
