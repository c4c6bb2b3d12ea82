"""Convolution, plain and transposed. TensorRT has no 1-D form, so 1-D runs as 2-D."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Size, Value
from refcompiler.conversion.workarounds.table import MAX_STRIDE
from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter

_CHANNELS = 8


def per_dim(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def fixed(*values: Any) -> str | None:
    """A converter check that declines if any of the values has a symbolic size."""
    return "a window, stride or channel count is dynamic" if symbols.symbols_in(values) else None


def _check(x: Any, weight: Any, bias: Any, *geometry: Any) -> str | None:
    return fixed(x.shape[1], weight, geometry)


@converter(aten.convolution.default, dtypes=FLOATS, is_matmul=True, check=_check)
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
    output_padding = per_dim(output_padding, count)
    if count == 1:
        x, weight, shape = x.unsqueeze(-1), weight.unsqueeze(-1), [*shape, 1]
        stride, padding, dilation = [*stride, 1], [*padding, 0], [*dilation, 1]
    [x] = net.accumulated(x)
    has_gaps = any(step > size for step, size in zip(stride, weight.dims[2:], strict=True))
    is_unusual = count == 3 or set(dilation) != {1} or x.dtype == torch.bfloat16 or has_gaps
    if transposed and not (is_unusual and net.needs("deconvolution")):
        geometry = {"stride_nd": stride, "dilation_nd": dilation}
        result = _apply(net, "deconvolution_nd", x, weight, None, num_groups=groups, **geometry)
        # Padding crops the full result, and output padding may reach past its end.
        if any(extra > pad for extra, pad in zip(output_padding, padding, strict=False)):
            result = result.pad([0, 0, *padding], shape, 0)
        elif any(padding):
            result = result.slice([0, 0, *padding], shape, [1] * x.rank)
    else:
        if transposed:
            x, weight = _as_plain(
                net, x, weight, groups, zip(shape[2:], stride, padding, dilation, strict=True)
            )
            stride, padding = [1] * len(stride), [0] * len(stride)
        is_thin = count == 2 and groups == 1 and _is_thin(x, weight, stride)
        for axis in range(len(stride)):
            is_patched = stride[axis] >= weight.dims[2 + axis]
            is_long = stride[axis] > MAX_STRIDE and net.needs("long-stride")
            if is_long or (is_thin and (axis == 1 or is_patched)):
                window = shape[2 + axis], stride[axis], padding[axis], dilation[axis]
                x, weight = _unrolled(net, x, weight, 2 + axis, *window)
                stride[axis], padding[axis], dilation[axis] = 1, 0, 1
        if is_thin:
            x, weight = _with_whole_channels(x), _with_whole_channels(weight)
        geometry = {"stride_nd": stride, "padding_nd": padding, "dilation_nd": dilation}
        shift = None if bias is None or weight.constant is None else bias.to(x.dtype).constant
        if (
            bias is None
            and groups > 1
            and weight.constant is not None
            and net.needs("scaled-groups")
        ):
            shift = torch.zeros(weight.dims[0], dtype=x.dtype)
        result = _apply(net, "convolution_nd", x, weight, shift, num_groups=groups, **geometry)
        bias = bias if shift is None else None
    if bias is not None:
        result = result + bias.to(x.dtype).along(1, x.rank)
    return result.reshape(net.shape) if count == 1 else result


def _is_thin(x: Value, weight: Value, stride: list[int]) -> bool:
    """Whether it is a strided, large-kernel convolution of few channels, where TensorRT is slow."""
    is_known = weight.constant is not None and -1 not in x.dims[1:]
    return is_known and weight.dims[1] < _CHANNELS and min(stride) > 1 and min(weight.dims[2:]) > 3


def _unrolled(
    net: Network,
    x: Value,
    weight: Value,
    dim: int,
    count: Size,
    stride: int,
    padding: int,
    dilation: int,
) -> tuple[Value, Value]:
    """Gather each window along `dim` into channels, for an equivalent convolution of stride 1."""
    taps, size = weight.dims[dim], x.shape[dim]
    offsets = Value(net, torch.arange(taps)[:, None] * dilation - padding)
    places = offsets + net.iota(count) * stride
    x = x.take(places.clip(0, size - 1), dim)
    if padding:
        inside = (places > -1) & (places < size)
        x = net.where(inside.reshape([taps, count, *[1] * (x.rank - dim - 2)]), x, 0)

    def folded(each: Value) -> Value:
        moved = each.permute([0, 1, dim, *(d for d in range(2, each.rank) if d != dim)])
        return moved.reshape([moved.shape[0], moved.dims[1] * taps, *moved.shape[3:]])

    return folded(x), folded(weight.unsqueeze(dim + 1))


def _with_whole_channels(x: Value) -> Value:
    """Zero-pad the channels to a multiple of `_CHANNELS`, which TensorRT's fast kernels need."""
    channels = -(-x.dims[1] // _CHANNELS) * _CHANNELS
    if x.constant is not None:
        return Value(x.net, F.pad(x.constant, (0, 0, 0, 0, 0, channels - x.dims[1])))
    return x.pad([0] * 4, [x.shape[0], channels, *x.shape[2:]], 0)


def _apply(
    net: Network, kind: str, x: Value, weight: Value, shift: Any, **attributes: Any
) -> Value:
    weight = weight.to(x.dtype)
    kernel = net.trt.Weights() if weight.constant is None else weight.constant
    layer = net.add(kind, x, net.shape[1], weight.dims[2:], kernel, shift, **attributes)
    if weight.constant is None:
        net.set_input(layer, 1, weight)
    return net.output_of(layer)


def _as_plain(
    net: Network, x: Value, weight: Value, groups: int, geometry: Iterable[tuple[Any, ...]]
) -> tuple[Value, Value]:
    """Turn a transposed convolution into a plain one: zero-fill the strides, flip the kernel."""
    channels, maps, *window = weight.dims
    weight = weight.reshape([groups, channels // groups, maps, *window])
    weight = weight.permute([0, 2, 1, *range(3, weight.rank)])
    weight = weight.reshape([groups * maps, channels // groups, *window])
    for dim, (size, stride, padding, dilation) in enumerate(geometry, start=2):
        taps = weight.dims[dim]
        weight = weight.take(Value(net, torch.arange(taps).flip(0)), dim)
        places = net.iota(size + dilation * (taps - 1)) + (padding - dilation * (taps - 1))
        filled = (places > -1) & (places // stride < x.shape[dim]) & (places % stride).equals(0)
        spread = x.take(net.where(filled, places // stride, 0), dim)
        x = net.where(filled.along(dim, x.rank), spread, 0)
    return x, weight
