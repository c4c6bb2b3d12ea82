"""Ops that write elements by index.

TensorRT's scatter layer only overwrites. To accumulate updates that share a destination, every
destination is compared with every index, which suits small tensors only.
"""

import math
from typing import Any

import torch

from refcompiler.conversion.converters.indexing import Selection, integer_indices
from refcompiler.conversion.converters.pointwise import extremum
from refcompiler.conversion.converters.reduction import countable, extreme
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Size, Value, product
from refcompiler.errors import TensorRTError
from refcompiler.ir import in_place, symbols
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, MAX_RANK, converter

_MAX_COMPARISONS = 1 << 26


def _affordable(x: torch.Tensor, *updates: Any) -> str | None:
    if x.dim() == MAX_RANK:
        return "too many dimensions"
    if math.prod(map(symbols.largest, [*x.shape, *updates])) > _MAX_COMPARISONS:
        return "TensorRT has no accumulating scatter, and comparing all pairs would be slow here"
    return None


def _overwrite(net: Network, x: Value, rows: Value, updates: Value) -> Value:
    # The layer checks no bounds, and a stray write could reach any tensor on the GPU.
    rows = rows.clip(0, x.shape[0] - 1).unsqueeze(-1)
    return net.layer("scatter", x, rows, updates, net.trt.ScatterMode.ND)


def _combine(
    net: Network, x: Value, dim: int, index: Value, updates: Value, how: str, include_self: bool
) -> Value:
    """Scatter `updates` into `x` along `dim`, reducing by `how` those that share a destination.

    `index` broadcasts to `updates`, whose shape is that of `x` except along `dim`.
    """
    x, updates = countable(x).widened(), countable(updates).widened()
    meets = index.unsqueeze(dim).equals(net.iota(x.shape[dim]).along(dim, x.rank + 1))
    op = {"prod": "PROD", "amax": "MAX", "amin": "MIN"}.get(how, "SUM")
    limits = (-math.inf, math.inf) if x.dtype.is_floating_point else _limits(x.dtype)
    neutral = {"SUM": 0, "PROD": 1, "MAX": limits[0], "MIN": limits[1]}[op]
    pairs = net.where(meets, updates.unsqueeze(dim), neutral)
    if op in ("MAX", "MIN"):
        result = extreme(op, net, pairs, dim + 1)
        result = extremum(net, op, x, result) if include_self else result
    else:
        result = net.reduce(op, pairs, [dim + 1], False)
        result = net.elementwise(op, x, result) if include_self else result
    count = net.reduce("SUM", meets.to(torch.int32), [dim + 1], False)
    if how == "mean":
        terms = net.elementwise("MAX", count + int(include_self), 1).to(x.dtype)
        result = result / terms if x.dtype.is_floating_point else result.to(net.dtype) // terms
    return net.where(count > 0, result, x)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _check_index_put(x: Any, indices: list[Any], values: Any, accumulate: bool) -> str | None:
    if reason := integer_indices(x, indices):
        return reason
    shapes = [index.shape[::-1] for index in indices if index is not None]
    counts = [
        max(symbols.largest(shape[dim]) for shape in shapes if dim < len(shape))
        for dim in range(max(map(len, shapes)))
    ]
    return _affordable(x, *counts) if accumulate else None


@converter(aten.index_put.default, aten._unsafe_index_put.default, check=_check_index_put)
def index_put(
    net: Network, x: Value, indices: list[Value | None], values: Value, accumulate: bool
) -> Value:
    """Bring the indexed dimensions to the front as one, so that the updates are rows."""
    chosen = Selection(net, x, indices)
    order, kept = [*chosen.dims, *chosen.rest], [x.shape[dim] for dim in chosen.rest]
    table = x.permute(order).reshape([chosen.size, *kept])
    axis, picks = chosen.axis, chosen.offsets.shape
    shape = [*kept[:axis], *picks, *kept[axis:]]
    values = values.to(net.dtype).reshape(values.shape[max(values.rank - len(shape), 0) :])
    end, count = axis + len(picks), product(picks)
    updates = values.expand(shape).permute(
        [*range(axis, end), *range(axis), *range(end, len(shape))]
    )
    rows, updates = chosen.offsets.reshape([count]), updates.reshape([count, *kept])
    if accumulate:
        table = _combine(net, table, 0, rows.along(0, table.rank), updates, "sum", True)
    else:
        table = _overwrite(net, table, rows, updates)
    return table.reshape([x.shape[dim] for dim in order]).permute(map(order.index, range(x.rank)))


def _check_write(cache: torch.Tensor, rows: Any, dim: int, *_: Any) -> str | None:
    if cache.dtype not in FLOATS:  # float64, which the network would hold a copy of
        return f"TensorRT cannot write to {cache.dtype} in place"
    is_dynamic = symbols.symbols_in(in_place.as_cache(cache.shape, dim)[1:])
    return (
        "TensorRT writes in place only if no size but the batch is dynamic" if is_dynamic else None
    )


@converter(in_place.WRITE_ROWS, dtypes=FLOATS, check=_check_write)
def write_rows(
    net: Network, cache: Value, rows: Value, dim: int, index: Value | None, start: Size
) -> Value:
    """`cache` is an input, which the network declares in the shape `as_cache`.

    Lowering gives an engine only an `index` that counts up by one.
    """
    if not (hasattr(net.definition, "add_kv_cache_update") and hasattr(net.trt, "KVCacheMode")):
        raise TensorRTError(f"{net.library.name} cannot write to a cache in place")
    (batch, heads, length, width), count = cache.shape, rows.shape[dim]
    rows = rows.to(cache.dtype).expand([*net.shape[:dim], count, *net.shape[dim + 1 :]])
    first = net.constant(start).reshape([1]) if index is None else index.narrow(0, 0, 1)
    first = first.to(torch.int64)
    # As for a scatter, no position may lead outside the tensor.
    first = net.where(first < 0, first + length, first)
    first = first.clip(0, length - count).to(torch.int32).expand([batch])
    rows = rows.reshape([batch, heads, count, width])
    written = net.layer("kv_cache_update", cache, rows, first, net.trt.KVCacheMode.LINEAR)
    net.written[cache] = written
    return written.reshape(net.shape)


def _operands(net: Network, x: Value, dim: int, index: Value, source: Operand) -> tuple[Any, ...]:
    """Give each scatter operand at least one dimension, and cut the source to the index's shape."""
    rank = max(x.rank, 1)
    x, index = x.with_rank(rank), index.with_rank(rank).to(torch.int64)
    source = net.constant(source, net.dtype)
    stride = [int(source.rank > 0)] * rank
    return x, dim % rank, index, source.with_rank(rank).slice([0] * rank, index.shape, stride)


@converter(aten.scatter.src, aten.scatter.value)
def scatter(net: Network, x: Value, dim: int, index: Value, source: Operand) -> Value:
    x, dim, index, source = _operands(net, x, dim, index, source)
    offsets = index * product(x.shape[dim + 1 :])
    for axis in set(range(x.rank)) - {dim}:
        steps = net.iota(index.shape[axis]) * product(x.shape[axis + 1 :])
        offsets = offsets + steps.along(axis, x.rank)
    flat = (part.reshape([product(part.shape)]) for part in (x, offsets, source))
    return _overwrite(net, *flat).reshape(net.shape)


def _check_scatter(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any) -> str | None:
    return _affordable(x, index.shape[dim] if index.dim() else 1)


@converter(
    aten.scatter_add.default,
    aten.scatter_reduce.two,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    check=_check_scatter,
)
def scatter_reduce(
    net: Network,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    how: str = "sum",
    include_self: bool = True,
) -> Value:
    x, dim, index, source = _operands(net, x, dim, index, source)
    # The index may be smaller than `x` in other dimensions. Pad it with -1, which never matches.
    shape = [*x.shape[:dim], index.shape[dim], *x.shape[dim + 1 :]]
    index, source = index.pad([0] * x.rank, shape, -1), source.pad([0] * x.rank, shape, 0)
    how = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(how, how)
    return _combine(net, x, dim, index, source, how, include_self).reshape(net.shape)
