"""LSTM, GRU and RNN layers, written once for torch tensors and for the values of a network."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from refcompiler import torch_compat
from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten

# Past this many steps, over all layers and directions, an unrolled layer takes minutes to build.
_MAX_STEPS = 512

# One time step: (`torch` or a stand-in, projected input, projected hidden state, state) -> state.
Cell = Callable[[Any, Any, Any, list[Any]], list[Any]]


def _lstm(f: Any, given: Any, kept: Any, state: list[Any]) -> list[Any]:
    admit, forget, candidate, emit = f.chunk(given + kept, 4, -1)
    memory = f.sigmoid(forget) * state[1] + f.sigmoid(admit) * f.tanh(candidate)
    return [f.sigmoid(emit) * f.tanh(memory), memory]


def _gru(f: Any, given: Any, kept: Any, state: list[Any]) -> list[Any]:
    reset, update, _ = f.chunk(f.sigmoid(given + kept), 3, -1)
    candidate = f.tanh(f.chunk(given, 3, -1)[2] + reset * f.chunk(kept, 3, -1)[2])
    return [candidate + update * (state[0] - candidate)]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda f, given, kept, _: [f.tanh(given + kept)],
    "rnn_relu": lambda f, given, kept, _: [f.relu(given + kept)],
}


def stack(cat: Any, run: Any, x: Any, initial: Any, weights: list[Any], *rest: Any) -> Any:
    """The op's results, given its arguments and `run` for one layer in one direction.

    `run(x, state, weights, backwards)` returns each step's output, and the last state. It gets two
    matrices, their biases, and for an LSTM with `proj_size` a third matrix.
    """
    has_biases, layers, _, _, bidirectional, batch_first = rest
    order, directions = [1, 0, 2] if batch_first else [0, 1, 2], 1 + bidirectional
    x, initial = x.permute(order), initial if isinstance(initial, list | tuple) else [initial]
    each, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = list(weights[index * each : (index + 1) * each])
            own[2:2] = [] if has_biases else [None, None]
            state = [s.narrow(0, index, 1).reshape(s.shape[1:]) for s in initial]
            sequence, state = run(x, state, own, bool(backwards))
            sequences.append(sequence)
            finals.append([part.unsqueeze(0) for part in state])
        x = cat(sequences, 2)
    return x.permute(order), *(cat(parts, 0) for parts in zip(*finals, strict=True))


def is_unrolled(x: Tensor, *rest: Any) -> bool:
    """Whether the op with these arguments is written out step by step, or else becomes a loop."""
    *_, layers, _, _, bidirectional, batch_first = rest
    length = symbols.expression(x.shape[batch_first])
    return bool(length.is_Integer and length * layers * (1 + bidirectional) <= _MAX_STEPS)


def has_dynamic_loop(graph: Graph) -> bool:
    """Whether an engine for this graph loops over dynamic sizes. No CUDA graph can capture that."""
    layers = [getattr(aten, name).input for name in CELLS]
    return any(n.target in layers and symbols.symbols_in(graphs.value(n)) for n in graph.nodes)


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """While tracing, keep a dynamic length dynamic.

    PyTorch finds the shapes of a layer's results by running each step, which fixes their count.
    """
    with contextlib.ExitStack() as patches:
        for op in (getattr(aten, name).input for name in CELLS):
            patches.enter_context(torch_compat.wrapping_python_kernels(op, _wrap))
        yield


def _wrap(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def shapes_only(x: Tensor, initial: Any, *rest: Any) -> Any:
        *_, bidirectional, batch_first = rest
        # A tracer that records the layer's parts needs the real ones, and so does autocast.
        needs_parts = get_proxy_mode() is not None or torch.is_autocast_enabled(x.device.type)
        is_example = isinstance(x, torch_compat.FakeTensor)
        if needs_parts or not is_example or is_unrolled(x, *rest):
            return kernel(x, initial, *rest)
        states = [initial] if isinstance(initial, Tensor) else initial
        length, batch = x.shape[batch_first], x.shape[not batch_first]
        result = x.new_empty(length, batch, states[0].shape[2] * (1 + bidirectional))
        return result.transpose(0, int(batch_first)), *(x.new_empty(s.shape) for s in states)

    return shapes_only
