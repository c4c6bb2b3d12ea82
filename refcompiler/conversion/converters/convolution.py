"""Convolution and pooling. TensorRT has no 1-D forms, so those gain a dimension."""

from collections.abc import Sequence
from typing import Any

from refcompiler import symbols
from refcompiler.conversion.converters.pointwise import relu
from refcompiler.conversion.network import Network, Value
from refcompiler.graphs import aten
from refcompiler.registry import FLOATS, converter


def _per_dim(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def _fixed(*values: Any) -> str | None:
    return "a window, stride or channel count is dynamic" if symbols.symbols_in(values) else None


def _check_convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    *_: Any,
) -> str | None:
    if transposed:
        return "transposed convolution has no converter"
    return _fixed(x.shape[1], weight, stride, padding, dilation)


@converter(aten.convolution.default, dtypes=FLOATS, product=True, check=_check_convolution)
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
    count = x.rank - 2
    stride, padding, dilation = (_per_dim(values, count) for values in (stride, padding, dilation))
    if count == 1:
        x, weight = x.reshape([*x.shape, 1]), weight.reshape([*weight.shape, 1])
        stride, padding, dilation = [*stride, 1], [*padding, 0], [*dilation, 1]
    [x] = net.accumulated(x)
    kernel = weight.to(x.dtype).constant
    shift = None if bias is None or kernel is None else bias.to(x.dtype).constant
    layer = net.add(
        "convolution_nd",
        x,
        weight.dims[0],
        weight.dims[2:],
        net.trt.Weights() if kernel is None else kernel,
        shift,
        stride_nd=stride,
        padding_nd=padding,
        dilation_nd=dilation,
        num_groups=groups,
    )
    if kernel is None:
        layer.set_input(1, weight.to(x.dtype).tensor)
    result = net.output_of(layer)
    if bias is not None and shift is None:
        result = result + bias.to(x.dtype).reshape([*bias.shape, *[1] * (x.rank - 2)])
    return result.reshape(net.shape) if count == 1 else result


def _pool(
    net: Network, kind: str, x: Value, window: Any, stride: Any, padding: Any, **attributes: Any
) -> Value:
    window, stride, padding = (
        _per_dim(values, 2) for values in (window, stride or window, padding)
    )
    result = net.layer(
        "pooling_nd",
        x.with_rank(4),
        getattr(net.trt.PoolingType, kind),
        window,
        stride_nd=stride,
        padding_nd=padding,
        **attributes,
    )
    return result if x.rank == 4 else result.reshape(net.shape)


def _check_max_pool(
    x: Any, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> str | None:
    if ceil_mode or set(dilation) != {1}:
        return "ceil_mode and dilation have no converter"
    return _fixed(window, stride, padding)


@converter(aten.max_pool2d_with_indices.default, dtypes=FLOATS, results=1, check=_check_max_pool)
def max_pool(net: Network, x: Value, window: Any, stride: Any, padding: Any, *_: Any) -> Value:
    # TensorRT's maximum skips NaNs. A mean of values that are not negative is NaN only if one is.
    probe = _pool(net, "AVERAGE", relu(net, x), window, stride, padding)
    return net.where(
        net.unary("ISNAN", probe), probe, _pool(net, "MAX", x, window, stride, padding)
    )


def _check_avg_pool(
    x: Any, window: Any, stride: Any, padding: Any, ceil_mode: bool, counted: bool, divisor: Any
) -> str | None:
    if ceil_mode or divisor is not None:
        return "ceil_mode and divisor_override have no converter"
    return _fixed(window, stride, padding)


@converter(aten.avg_pool2d.default, dtypes=FLOATS, check=_check_avg_pool)
def avg_pool(
    net: Network,
    x: Value,
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: None,
) -> Value:
    excluded = not count_include_pad
    return _pool(
        net, "AVERAGE", x, window, stride, padding, average_count_excludes_padding=excluded
    )
