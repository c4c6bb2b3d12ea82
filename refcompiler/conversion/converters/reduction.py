"""Ops that reduce over dimensions. Half precision is summed in float32, as in PyTorch."""

import functools
import math
from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value, product
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


def _dims(x: Value, dim: list[int] | int | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.rank))


def countable(x: Value) -> Value:
    """Cast booleans to int32, since most arithmetic layers do not accept them."""
    return x.to(torch.int32) if x.dtype == torch.bool else x


def _accumulate(op: str, net: Network, x: Value, dim: Any, keepdim: bool, dtype: Any) -> Value:
    return net.reduce(op, countable(x.to(net.dtype).widened()), _dims(x, dim), keepdim)


def _accumulate_all(op: str, net: Network, x: Value, dtype: Any) -> Value:
    return _accumulate(op, net, x, None, False, dtype)


for _op, _some, _all in (
    ("SUM", aten.sum.dim_IntList, aten.sum.default),
    ("AVG", aten.mean.dim, aten.mean.default),
    ("PROD", aten.prod.dim_int, aten.prod.default),
):
    converter(_some)(functools.partial(_accumulate, _op))
    converter(_all)(functools.partial(_accumulate_all, _op))


def extreme(op: str, net: Network, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    dims = _dims(x, dim)
    result = net.reduce(op, countable(x), dims, keepdim)
    if not x.dtype.is_floating_point:
        return result
    # TensorRT skips NaNs here, where PyTorch returns one.
    return net.where(net.any(net.isnan(x), dims, keepdim), math.nan, result)


def _extreme_and_place(
    op: str, net: Network, x: Value, dim: int | None, keepdim: bool
) -> list[Value]:
    """The max or min, and its index: that of the first NaN, or else of the first extreme."""
    if dim is None or x.rank == 0:
        x, dim = x.reshape([product(x.shape)]), 0
    best = extreme(op, net, x, dim, True)
    found = countable(x).equals(best)
    found = found | net.isnan(x) if x.dtype.is_floating_point else found
    places = net.where(found, net.iota(x.shape[dim]).along(dim, x.rank), x.shape[dim])
    return [best.reshape(net.shape), net.reduce("MIN", places, [dim], True).reshape(net.shape)]


def _place(op: str, net: Network, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _extreme_and_place(op, net, x, dim, keepdim)[1]


for _op, _over, _packet, _arg in (
    ("MAX", aten.amax, aten.max, aten.argmax),
    ("MIN", aten.amin, aten.min, aten.argmin),
):
    converter(_over.default, _packet.default)(functools.partial(extreme, _op))
    converter(_packet.dim)(functools.partial(_extreme_and_place, _op))
    converter(_arg.default)(functools.partial(_place, _op))


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(net: Network, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if isinstance(dim, list) and not dim:
        return x.to(torch.bool)
    return net.any(x, _dims(x, dim), keepdim)


def _spread(
    root: bool, net: Network, x: Value, dim: Any, correction: float | None, keepdim: bool
) -> list[Value]:
    """Variance, or std if `root`. It takes two passes: E[x^2] - E[x]^2 cancels for a large mean."""
    x, dims = x.widened(), _dims(x, dim)
    mean = net.reduce("AVG", x, dims, True)
    offsets = x - mean
    count = net.constant(product(x.shape[dim] for dim in dims if x.rank), torch.float32)
    freedom = net.elementwise("MAX", count - (1 if correction is None else correction), 0)
    variance = net.reduce("SUM", offsets * offsets, dims, keepdim) / freedom
    spread = net.unary("SQRT", variance) if root else variance
    return [spread, mean.reshape(net.shape)][: len(net.result_shapes())]


converter(aten.var.correction, aten.var_mean.correction, dtypes=FLOATS)(
    functools.partial(_spread, False)
)
converter(aten.std.correction, aten.std_mean.correction, dtypes=FLOATS)(
    functools.partial(_spread, True)
)


@converter(aten.cumsum.default)
def cumsum(net: Network, x: Value, dim: int, dtype: Any) -> Value:
    if x.rank == 0:
        return x
    terms = x.to(net.dtype).to(torch.float32 if net.dtype.is_floating_point else torch.int64)
    axis = net.constant(dim % x.rank, torch.int32)
    return net.layer("cumulative", terms, axis, net.trt.CumulativeOperation.SUM, False, False)
