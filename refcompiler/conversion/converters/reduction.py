"""Ops that reduce over dimensions. Short floats are summed in float32, as in PyTorch."""

import functools
from typing import Any

import torch

from refcompiler.conversion.network import Network, Value
from refcompiler.graphs import aten
from refcompiler.registry import FLOATS, NUMBERS, converter


def _dims(x: Value, dim: list[int] | int | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.rank))


def _accumulate(op: str, net: Network, x: Value, dim: Any, keepdim: bool, dtype: Any) -> Value:
    if net.dtype == torch.bool:
        return net.any(x, _dims(x, dim), keepdim)
    return net.reduce(op, x.to(net.dtype).widened(), _dims(x, dim), keepdim)


def _accumulate_all(op: str, net: Network, x: Value, dtype: Any) -> Value:
    return _accumulate(op, net, x, None, False, dtype)


converter(aten.sum.dim_IntList)(functools.partial(_accumulate, "SUM"))
converter(aten.sum.default)(functools.partial(_accumulate_all, "SUM"))
converter(aten.mean.dim, dtypes=FLOATS)(functools.partial(_accumulate, "AVG"))
converter(aten.mean.default, dtypes=FLOATS)(functools.partial(_accumulate_all, "AVG"))


def _extreme(op: str, net: Network, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    dims = _dims(x, dim)
    result = net.reduce(op, x, dims, keepdim)
    if not x.dtype.is_floating_point:
        return result
    # TensorRT skips NaNs here, where PyTorch returns one.
    return net.where(net.any(net.unary("ISNAN", x), dims, keepdim), float("nan"), result)


converter(aten.amax.default, aten.max.default, dtypes=NUMBERS)(functools.partial(_extreme, "MAX"))
converter(aten.amin.default, aten.min.default, dtypes=NUMBERS)(functools.partial(_extreme, "MIN"))


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(net: Network, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if isinstance(dim, list) and not dim:
        return x.to(torch.bool)
    return net.any(x, _dims(x, dim), keepdim)


@converter(aten.cumsum.default)
def cumsum(net: Network, x: Value, dim: int, dtype: Any) -> Value:
    if x.rank == 0:
        return x
    terms = x.to(net.dtype).to(torch.float32 if net.dtype.is_floating_point else torch.int64)
    axis = net.constant(dim % x.rank, torch.int32)
    return net.layer("cumulative", terms, axis, net.trt.CumulativeOperation.SUM, False, False)
