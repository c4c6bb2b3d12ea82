"""LSTM, GRU and RNN layers as counted loops, for a sequence that is long or of dynamic length."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.conversion.converters.linear import linear
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Size, Value
from refcompiler.ir import recurrence
from refcompiler.support.registry import FLOATS, converter

# One time step: (projected input, projected hidden state, old state) -> new state.
Cell = Callable[[Network, Value, Value, list[Value]], list[Value]]


def _gates(x: Value, count: int, batch: Size) -> list[Value]:
    width = x.dims[1] // count
    return [x.slice([0, gate * width], [batch, width], [1, 1]) for gate in range(count)]


def _lstm(net: Network, given: Value, kept: Value, state: list[Value]) -> list[Value]:
    admit, forget, candidate, emit = _gates(given + kept, 4, given.shape[0])
    admit, forget, emit = (net.activation("SIGMOID", x) for x in (admit, forget, emit))
    memory = forget * state[1] + admit * net.activation("TANH", candidate)
    return [emit * net.activation("TANH", memory), memory]


def _gru(net: Network, given: Value, kept: Value, state: list[Value]) -> list[Value]:
    new, old = (_gates(x, 3, given.shape[0]) for x in (given, kept))
    reset, update = (net.activation("SIGMOID", new[gate] + old[gate]) for gate in range(2))
    candidate = net.activation("TANH", new[2] + reset * old[2])
    return [candidate + update * (state[0] - candidate)]


def _direction(
    net: Network, cell: Cell, x: Value, initial: list[Value], weights: list[Value], backwards: bool
) -> tuple[Value, list[Value]]:
    """One layer in one direction: the hidden state after each step, and the final state."""
    biases: Any = weights[2:4] if len(weights) > 3 else [None, None]
    length, batch = x.shape[:2]
    steps = net.constant(length, torch.int32)
    projected = linear(net, x, weights[0], biases[0]).to(x.dtype)
    loop = net.library.checked(net.definition.add_loop(), "add a loop")
    net.add("trip_limit", steps, net.trt.TripLimit.COUNT, loop=loop)
    reader = net.add("iterator", projected, 0, backwards, loop=loop)
    given = net.output_of(reader, [batch, projected.dims[2]])
    carriers = [net.add("recurrence", part, loop=loop) for part in initial]
    state = [net.output_of(each, part.shape) for each, part in zip(carriers, initial, strict=True)]
    new = cell(net, given, linear(net, state[0], weights[1], biases[1]).to(x.dtype), state)
    if len(weights) % 2:  # an LSTM with `proj_size`
        new[0] = linear(net, new[0], weights[-1], None).to(x.dtype)
    for carrier, part in zip(carriers, new, strict=True):
        net.set_input(carrier, 1, part)
    kinds = net.trt.LoopOutput
    order = kinds.REVERSE if backwards else kinds.CONCATENATE
    writer = net.add("loop_output", new[0], order, 0, loop=loop)
    net.set_input(writer, 1, steps)
    finals = [
        net.output_of(net.add("loop_output", part, kinds.LAST_VALUE, 0, loop=loop), part.shape)
        for part in state
    ]
    return net.output_of(writer, [length, *state[0].shape]), finals


def _layers(
    cell: Cell,
    net: Network,
    x: Value,
    initial: Value | list[Value],
    weights: list[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    order, directions = [1, 0, 2] if batch_first else [0, 1, 2], 1 + bidirectional
    x, states = x.permute(order), [initial] if isinstance(initial, Value) else initial
    each, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = weights[index * each : (index + 1) * each]
            start = [s.narrow(0, index, 1).reshape([x.shape[1], s.dims[2]]) for s in states]
            sequence, final = _direction(net, cell, x, start, own, bool(backwards))
            sequences.append(sequence)
            finals.append([part.unsqueeze(0) for part in final])
        x = net.concatenate(sequences, 2).reshape([*x.shape[:2], directions * states[0].dims[2]])
    return [x.permute(order), *(net.concatenate(parts, 0) for parts in zip(*finals, strict=True))]


def _check(x: torch.Tensor, initial: Any, weights: list[torch.Tensor], *rest: Any) -> str | None:
    _, layers, _, _, bidirectional, batch_first = rest
    if recurrence.is_unrolled(x, layers, bidirectional, batch_first):
        return "a short sequence is unrolled instead"
    is_fixed = all(isinstance(size, int) for weight in weights for size in weight.shape)
    return None if is_fixed else "the weights have a dynamic shape"


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda net, given, kept, _: [net.activation("TANH", given + kept)],
    "rnn_relu": lambda net, given, kept, _: [net.activation("RELU", given + kept)],
}
for _name, _cell in _CELLS.items():
    converter(recurrence.LAYERS[_name], dtypes=FLOATS, is_matmul=True, check=_check)(
        functools.partial(_layers, _cell)
    )
