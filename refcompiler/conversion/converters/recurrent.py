"""LSTM, GRU and RNN layers as counted loops, for a sequence that is long or of dynamic length."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from refcompiler.conversion.converters.linear import linear
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value
from refcompiler.ir import recurrence, symbols
from refcompiler.ir.ops import aten
from refcompiler.ir.recurrence import Cell
from refcompiler.support.registry import FLOATS, converter


def _looped(cell: Cell, x: Value, initial: list[Value], weights: list[Any], backwards: bool) -> Any:
    net, (length, batch, _) = x.net, x.shape

    def chunk(gates: Value, count: int, dim: int) -> list[Value]:
        width = gates.dims[1] // count
        return [gates.slice([0, gate * width], [batch, width], [1, 1]) for gate in range(count)]

    activations = {f: partial(net.activation, f.upper()) for f in ("sigmoid", "tanh", "relu")}
    steps = net.constant(length, torch.int32)
    projected = linear(net, x, weights[0], weights[2]).to(x.dtype)
    loop = net.library.checked(net.definition.add_loop(), "add a loop")
    net.add("trip_limit", steps, net.trt.TripLimit.COUNT, loop=loop)
    given = net.layer("iterator", projected, 0, backwards, loop=loop)
    carriers = [net.add("recurrence", part, loop=loop) for part in initial]
    state = [net.output_of(each, part.shape) for each, part in zip(carriers, initial, strict=True)]
    kept = linear(net, state[0], weights[1], weights[3]).to(x.dtype)
    new = cell(SimpleNamespace(chunk=chunk, **activations), given, kept, state)
    if weights[4:]:
        new[0] = linear(net, new[0], weights[4], None).to(x.dtype)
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


def _layers(cell: Cell, net: Network, *arguments: Any) -> Any:
    return recurrence.stack(net.concatenate, partial(_looped, cell), *arguments)


def _check(*arguments: Any) -> str | None:
    if recurrence.is_unrolled(*arguments):
        return "a short sequence is unrolled instead"
    return "the weights have a dynamic shape" if symbols.symbols_in(arguments[2]) else None


for _name, _cell in recurrence.CELLS.items():
    _op = getattr(aten, _name).input
    converter(_op, dtypes=FLOATS, is_matmul=True, check=_check)(partial(_layers, _cell))
