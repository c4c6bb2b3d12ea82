"""Top-k and sort. TensorRT's layer ignores NaN, which PyTorch ranks above all."""

import math
from typing import Any

import torch

from refcompiler.conversion.converters.reduction import countable
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Size, Value, axes
from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.support.registry import converter

_MAX_K = 3840
_LAST_DIMS = 4  # the layer ranks along one of the last four dimensions only


def _few_enough(x: torch.Tensor, k: Any, *_: Any) -> str | None:
    if symbols.largest(k) > _MAX_K:
        return f"TensorRT ranks at most {_MAX_K} elements, and there may be more"
    return None


@converter(aten.topk.default, check=_few_enough)
def topk(net: Network, x: Value, k: Size, dim: int, largest: bool, *_: Any) -> list[Value]:
    return _ranked(net, x, k, dim, largest, stable=False)


def _ranked(net: Network, x: Value, k: Size, dim: int, largest: bool, stable: bool) -> list[Value]:
    rank = max(x.rank, 2)  # the layer needs two dimensions
    dim = dim % rank if x.rank > 1 else 1
    order = list(range(rank))
    if dim < rank - _LAST_DIMS:
        order[dim], order[-1], dim = rank - 1, dim, rank - 1
    x = countable(x).with_rank(rank).permute(order)

    def best(keys: Value, largest: bool = largest) -> list[Value]:
        operation = getattr(net.trt.TopKOperation, "MAX" if largest else "MIN")
        layer = net.add("topk", keys, operation, k if isinstance(k, int) else 1, axes(x, [dim]))
        if isinstance(k, Value):
            net.set_input(layer, 1, k.to(torch.int32))
        return [Value(net, layer.get_output(index)) for index in range(2)]

    def at(places: Value) -> Value:
        return net.layer("gather_v2", x, places, net.trt.GatherMode.ELEMENT, axis=dim)

    if x.dtype.is_floating_point:
        # Rank with NaN replaced by infinity, which is right except for the order of NaNs and
        # infinities. A second top-k ranks just those.
        rough = best(net.where(net.isnan(x), math.inf, x))[1]
        kinds, exact = best(net.where(net.isnan(x), 2, x.equals(math.inf).to(x.dtype)))
        places = net.where(kinds > 0, exact, rough)
        values = at(places)
    else:
        values, places = best(x)
    if stable and not net.library.has_stable_topk:
        # Sort again, by run of equal values and then by place. No two such keys are equal.
        keys = _run_numbers(net, values, k, dim) * _MAX_K + places
        places = best(keys, largest=False)[0] % _MAX_K
        values = at(places)
    return [result.permute(order).reshape(net.shape) for result in (values, places)]


def _run_numbers(net: Network, values: Value, length: Size, dim: int) -> Value:
    """For each sorted value, how many different values come before it. NaNs count as equal."""
    previous = values.take(net.elementwise("MAX", net.iota(length) - 1, 0), dim)
    same = values.equals(previous)
    if values.dtype.is_floating_point:
        same = same | (net.isnan(values) & net.isnan(previous))
    axis, add = net.constant(dim, torch.int32), net.trt.CumulativeOperation.SUM
    return net.layer("cumulative", countable(~same), axis, add, False, False)


def _short_enough(x: torch.Tensor, stable: Any, dim: int, descending: bool) -> str | None:
    return _few_enough(x, x.shape[dim] if x.dim() else 1)


@converter(aten.sort.stable, check=_short_enough)
def stable_sort(net: Network, x: Value, stable: Any, dim: int, descending: bool) -> list[Value]:
    return _ranked(net, x, x.shape[dim] if x.rank else 1, dim, descending, stable=True)


@converter(aten.sort.default, check=lambda x, *how: _short_enough(x, True, *how))
def sort(net: Network, x: Value, dim: int, descending: bool) -> list[Value]:
    return stable_sort(net, x, True, dim, descending)
