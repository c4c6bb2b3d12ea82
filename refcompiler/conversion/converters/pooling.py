"""Pooling with TensorRT's layer. lowering/decompositions/pooling.py has the forms that it lacks."""

import functools
import math
from typing import Any

import torch

from refcompiler.conversion.converters.convolution import fixed, per_dim
from refcompiler.conversion.converters.pointwise import relu
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


class _Windows:
    """The windows of one op, over the last `count` dimensions."""

    def __init__(self, net: Network, count: int, size: Any, stride: Any, padding: Any) -> None:
        self.net, self.count = net, count
        self.size, self.stride, self.padding = (
            per_dim(values, count) for values in (size, stride or size, padding)
        )

    def pool(self, kind: str, x: Value, fill: float | None, **attributes: Any) -> Value:
        """Add the pooling layer. For `ceil_mode`, give `fill` to pad to the last window's end."""
        net, padding = self.net, self.padding
        x = x.with_rank(self.count + 2)
        if fill is not None:
            steps = zip(net.shape[-self.count :], self.stride, self.size, strict=True)
            shape = [*x.shape[:2], *((n - 1) * stride + size for n, stride, size in steps)]
            start = [0, 0, *(-pad for pad in padding)]
            x = x.pad(start, shape, fill)
            padding = [0] * self.count
        attributes.update(stride_nd=self.stride, padding_nd=padding)
        if kind == "AVERAGE" and any(padding) and net.needs("merged-poolings"):
            excludes = attributes.get("average_count_excludes_padding", True)
            if net.memo.setdefault("first pooling excludes padding", excludes) != excludes:
                x = x.fusion_barrier()
        pooling = getattr(net.trt.PoolingType, kind)
        result = net.layer("pooling_nd", x, pooling, self.size, **attributes)
        return result if result.rank == len(net.shape) else result.reshape(net.shape)

    def areas(self, x: Value, with_padding: bool) -> Value:
        """How many elements each window covers."""
        area = self.net.constant(1)
        for dim in range(-self.count, 0):
            margin = self.padding[dim] * with_padding
            start = self.net.iota(self.net.shape[dim]) * self.stride[dim] - self.padding[dim]
            first, last = (
                edge.clip(-margin, x.shape[dim] + margin)
                for edge in (start, start + self.size[dim])
            )
            area = area * (last - first).along(dim, x.rank)
        return area


def _check_max(x: Any, size: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> str | None:
    return (
        "TensorRT's layer has no dilation" if set(dilation) != {1} else fixed(size, stride, padding)
    )


def _max_pool(count: int, net: Network, x: Value, *geometry: Any) -> Value:
    size, stride, padding, _, ceil_mode = geometry
    windows, fills = _Windows(net, count, size, stride, padding), (0.0, -math.inf)
    # TensorRT's max pooling skips NaNs, and PyTorch's propagates them. The average of `relu(x)` is
    # NaN exactly where a window holds a NaN, so it finds those windows.
    probe = windows.pool("AVERAGE", relu(net, x), fills[0] if ceil_mode else None)
    return net.where(
        net.isnan(probe), probe, windows.pool("MAX", x, fills[1] if ceil_mode else None)
    )


def _avg_pool(count: int, net: Network, x: Value, *geometry: Any) -> Value:
    size, stride, padding, ceil_mode, count_include_pad, divisor = geometry
    windows = _Windows(net, count, size, stride, padding)
    if not (ceil_mode or divisor):
        excluded = not count_include_pad
        return windows.pool("AVERAGE", x, None, average_count_excludes_padding=excluded)
    sums = windows.pool("AVERAGE", x.widened(), 0.0) * math.prod(windows.size)
    return sums / (divisor or windows.areas(x, count_include_pad).to(torch.float32))


for _count in (2, 3):
    converter(
        getattr(aten, f"max_pool{_count}d_with_indices").default,
        dtypes=FLOATS,
        results=1,
        check=_check_max,
    )(functools.partial(_max_pool, _count))
    converter(
        getattr(aten, f"avg_pool{_count}d").default,
        dtypes=FLOATS,
        check=lambda x, *geometry: fixed(geometry),
    )(functools.partial(_avg_pool, _count))
