"""Ops that create a tensor from sizes and scalars. Small static ones are folded earlier."""

from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value
from refcompiler.ir.ops import aten
from refcompiler.support.registry import NUMBERS, converter


@converter(aten.full.default, aten.full_like.default)
def full(net: Network, template: Any, fill_value: Operand, *_: Any) -> Value:
    return net.constant(fill_value, net.dtype).expand(net.shape)


@converter(aten.scalar_tensor.default)
def scalar_tensor(net: Network, number: Operand, *_: Any) -> Value:
    return net.constant(number, net.dtype)


@converter(aten.arange.start_step, dtypes=NUMBERS)
def arange(net: Network, start: Operand, end: Operand, step: Operand, *_: Any) -> Value:
    dtype = torch.float32 if net.dtype.is_floating_point else torch.int64
    positions = net.iota(net.shape[0]).to(dtype)
    return positions * net.constant(step, dtype) + net.constant(start, dtype)


@converter(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(net: Network, *_: Any) -> Value:
    return full(net, None, 0)
