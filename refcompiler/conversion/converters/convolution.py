"""Convolution, plain and transposed. TensorRT has no 1-D form, so that gains a dimension."""

from collections.abc import Sequence
from typing import Any

import torch

from refcompiler import symbols
from refcompiler.conversion.network import Network, Value
from refcompiler.graphs import aten
from refcompiler.registry import FLOATS, converter


def per_dim(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def fixed(*values: Any) -> str | None:
    return "a window, stride or channel count is dynamic" if symbols.symbols_in(values) else None


def _check(x: Any, weight: Any, bias: Any, *geometry: Any) -> str | None:
    return fixed(x.shape[1], weight, geometry)


@converter(aten.convolution.default, dtypes=FLOATS, product=True, check=_check)
def convolution(
    net: Network,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    count, shape = x.rank - 2, net.shape
    stride, padding, dilation = (per_dim(values, count) for values in (stride, padding, dilation))
    if count == 1:
        x, weight, shape = x.unsqueeze(-1), weight.unsqueeze(-1), [*shape, 1]
        stride, padding, dilation = [*stride, 1], [*padding, 0], [*dilation, 1]
    [x] = net.accumulated(x)
    if transposed:
        x = x.widened() if x.dtype == torch.bfloat16 else x  # which this layer fails to build in
        weight = _dilated(net, weight.to(x.dtype), dilation)
        result = _apply(
            net, "deconvolution_nd", x, weight, None, stride_nd=stride, num_groups=groups
        )
        # Padding crops the full result, and output padding may reach past its end.
        if any(padding) or any(output_padding):
            result = result.slice([0, 0, *padding], shape, [1] * x.rank, net.constant(0, x.dtype))
    else:
        geometry = {"stride_nd": stride, "padding_nd": padding, "dilation_nd": dilation}
        folds = bias is not None and bias.constant is not None and weight.constant is not None
        shift, bias = (bias.to(x.dtype).constant, None) if folds else (None, bias)  # type: ignore[union-attr]
        result = _apply(net, "convolution_nd", x, weight, shift, num_groups=groups, **geometry)
    if bias is not None:
        result = result + bias.to(x.dtype).along(1, x.rank)
    return result.reshape(net.shape) if count == 1 else result


def _apply(
    net: Network, kind: str, x: Value, weight: Value, shift: Any, **attributes: Any
) -> Value:
    weight = weight.to(x.dtype)
    kernel = net.trt.Weights() if weight.constant is None else weight.constant
    layer = net.add(kind, x, net.shape[1], weight.dims[2:], kernel, shift, **attributes)
    if weight.constant is None:
        layer.set_input(1, weight.tensor)
    return net.output_of(layer)


def _dilated(net: Network, weight: Value, dilation: list[int]) -> Value:
    """With zeros between the taps. The layer's own dilation fails to build beside a stride."""
    for dim, gap in enumerate(dilation, start=2):
        if gap > 1:
            places = torch.arange((weight.dims[dim] - 1) * gap + 1)
            is_tap = Value(net, places % gap == 0).along(dim, weight.rank)
            weight = net.where(is_tap, weight.take(Value(net, places // gap), dim), 0)
    return weight
