"""Top-k and sort. TensorRT's layer is stable, but ignores NaN, which PyTorch ranks above all."""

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


def _few_enough(x: torch.Tensor, k: Any, *_: Any) -> str | None:
    if symbols.largest(k) > _MAX_K:
        return f"TensorRT ranks at most {_MAX_K} elements, and there may be more"
    return None


@converter(aten.topk.default, check=_few_enough)
def topk(net: Network, x: Value, k: Size, dim: int, largest: bool, *_: Any) -> list[Value]:
    rank = max(x.rank, 2)  # the layer needs two dimensions
    dim = dim % rank if x.rank > 1 else 1
    x = countable(x).with_rank(rank)
    operation = getattr(net.trt.TopKOperation, "MAX" if largest else "MIN")

    def best(keys: Value) -> list[Value]:
        layer = net.add("topk", keys, operation, k if isinstance(k, int) else 1, axes(x, [dim]))
        if isinstance(k, Value):
            net.set_input(layer, 1, k.to(torch.int32))
        return [Value(net, layer.get_output(index)) for index in range(2)]

    if x.dtype.is_floating_point:
        # Rank with NaN replaced by infinity, which is right except for the order of NaNs and
        # infinities. A second top-k ranks just those.
        rough = best(net.where(net.isnan(x), math.inf, x))[1]
        kinds, exact = best(net.where(net.isnan(x), 2, x.equals(math.inf).to(x.dtype)))
        places = net.where(kinds > 0, exact, rough)
        values = net.layer("gather_v2", x, places, net.trt.GatherMode.ELEMENT, axis=dim)
    else:
        values, places = best(x)
    return [values.reshape(net.shape), places.reshape(net.shape)]


def _short_enough(x: torch.Tensor, stable: Any, dim: int, descending: bool) -> str | None:
    return _few_enough(x, x.shape[dim] if x.dim() else 1)


@converter(aten.sort.stable, check=_short_enough)
def stable_sort(net: Network, x: Value, stable: Any, dim: int, descending: bool) -> list[Value]:
    return topk(net, x, x.shape[dim] if x.rank else 1, dim, descending)


@converter(aten.sort.default, check=lambda x, *how: _short_enough(x, True, *how))
def sort(net: Network, x: Value, dim: int, descending: bool) -> list[Value]:
    return stable_sort(net, x, True, dim, descending)
