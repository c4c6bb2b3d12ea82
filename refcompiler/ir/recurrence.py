"""What tracing, lowering and conversion all need to know of LSTM, GRU and RNN layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from refcompiler import torch_compat
from refcompiler.ir import symbols
from refcompiler.ir.ops import aten

LAYERS = {name: getattr(aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
# Past this many steps, over all layers and directions, an unrolled layer takes minutes to build.
MAX_UNROLLED_STEPS = 512


def is_unrolled(x: Tensor, layers: int, bidirectional: bool, batch_first: bool) -> bool:
    """Whether a layer is written out step by step. Any other becomes a TensorRT loop."""
    length = symbols.expression(x.shape[batch_first])
    return bool(length.is_Integer and length * layers * (1 + bidirectional) <= MAX_UNROLLED_STEPS)


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """While tracing, keep a dynamic length dynamic.

    PyTorch finds the shapes of a layer's results by running each step, which fixes their count.
    """
    with contextlib.ExitStack() as stack:
        for op in LAYERS.values():
            stack.enter_context(torch_compat.wrapping_python_kernels(op, _wrap))
        yield


def _wrap(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def shapes_only(x: Tensor, initial: Any, *rest: Any) -> Any:
        *_, layers, _, _, bidirectional, batch_first = rest
        # A tracer that records the layer's parts needs the real ones, and so does autocast.
        needs_parts = get_proxy_mode() is not None or torch.is_autocast_enabled(x.device.type)
        is_example = isinstance(x, torch_compat.FakeTensor)
        if needs_parts or not is_example or is_unrolled(x, layers, bidirectional, batch_first):
            return kernel(x, initial, *rest)
        states = [initial] if isinstance(initial, Tensor) else initial
        length, batch = x.shape[batch_first], x.shape[not batch_first]
        result = x.new_empty(length, batch, states[0].shape[2] * (1 + bidirectional))
        return result.transpose(0, int(batch_first)), *(x.new_empty(s.shape) for s in states)

    return shapes_only
