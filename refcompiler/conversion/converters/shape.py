"""Ops that rearrange elements. The result's shape comes from the exported graph."""

from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Size, Value
from refcompiler.conversion.workarounds.producers import TRANSPOSE
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


@converter(
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def reshape(net: Network, x: Value, *_: Any) -> Value:
    return x.reshape(net.shape)


@converter(aten.permute.default)
def permute(net: Network, x: Value, dims: list[int]) -> Value:
    return x.permute(dims)


@converter(aten.transpose.int)
def transpose(net: Network, x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


@converter(aten.expand.default)
def expand(net: Network, x: Value, size: list[Size], implicit: bool) -> Value:
    return x.expand(net.shape)


@converter(
    aten.repeat.default,
    check=lambda x, repeats: "too many dimensions" if len(repeats) > 7 else None,
)
def repeat(net: Network, x: Value, repeats: list[Size]) -> Value:
    x = x.with_rank(len(repeats))
    for dim, times in enumerate(repeats):
        if isinstance(times, Value) or times != 1:
            before, after = x.shape[:dim], x.shape[dim:]
            x = x.reshape([*before, 1, *after]).expand([*before, times, *after])
            x = x.reshape([*before, net.shape[dim], *after[1:]])
    return x


def _position(net: Network, index: Size, size: Size) -> Size:
    """Resolve a possibly negative index to one counted from the front."""
    if isinstance(index, int):
        return index + size if index < 0 else index
    return net.where(index < 0, index + size, index)


@converter(aten.slice.Tensor)
def slice_(net: Network, x: Value, dim: int, start: "Size | None", end: Any, step: Size) -> Value:
    first = 0 if start is None else _position(net, start, x.shape[dim])
    return x.narrow(dim, net.maximum(first, 0), net.shape[dim], step)


def _slice_tables(size: int, count: int, first: int, step: int) -> list[torch.Tensor]:
    """For each place along a dimension: whether a slice covers it, and with which element."""
    picks = torch.full((size,), -1)
    picks[first::step][:count] = torch.arange(count)
    return [picks >= 0, picks.clamp(min=0)]


@converter(aten.slice_scatter.default)
def slice_scatter(
    net: Network, x: Value, source: Value, dim: int, start: "Size | None", end: Any, step: Size
) -> Value:
    """Stretch the source to the whole dimension, and select from it where the slice lies."""
    dim %= x.rank
    first = net.maximum(0 if start is None else _position(net, start, x.shape[dim]), 0)
    size, count = x.shape[dim], source.shape[dim]
    fixed = [n for n in (size, count, first, step) if isinstance(n, int)]
    if len(fixed) == 4:
        # TensorRT would fold the arithmetic below too, but takes long over it.
        inside, picks = (Value(net, table) for table in _slice_tables(*fixed))
    else:
        offsets = net.iota(size) - first
        picks = offsets // step
        inside = (offsets > -1) & (picks < count) & (picks * step).equals(offsets)
        picks = net.where(inside, picks, 0)
    stretched = source.to(net.dtype).take(picks, dim)
    return net.where(inside.along(dim, x.rank), stretched, x)


@converter(aten.select.int)
def select(net: Network, x: Value, dim: int, index: Size) -> Value:
    return x.narrow(dim, _position(net, index, x.shape[dim]), 1).reshape(net.shape)


@converter(aten.split.Tensor, aten.split_with_sizes.default)
def split(net: Network, x: Value, sizes: Any, dim: int) -> list[Value]:
    parts: list[Value] = []
    start: Size = 0
    for shape in net.result_shapes():
        parts.append(x.narrow(dim, start, shape[dim]))
        start = start + shape[dim]
    return parts


@converter(aten.cat.default)
def cat(net: Network, tensors: list[Value], dim: int) -> Value:
    parts = [x.to(net.dtype) for x in tensors]
    # After a transpose, any dimension may be an image's height or width.
    may_join_images = dim % parts[0].rank > 1 or any(x.producer.follows([TRANSPOSE]) for x in parts)
    if may_join_images and net.needs("image-concatenation", *parts):
        parts = [x.fusion_barrier() for x in parts]
    return net.concatenate(parts, dim)


@converter(aten.flip.default)
def flip(net: Network, x: Value, dims: list[int]) -> Value:
    if x.rank == 0:
        return x
    flipped = {dim % x.rank for dim in dims}
    start = [size - 1 if dim in flipped else 0 for dim, size in enumerate(x.shape)]
    return x.slice(start, x.shape, [-1 if dim in flipped else 1 for dim in range(x.rank)])


@converter(aten.constant_pad_nd.default)
def constant_pad(net: Network, x: Value, pad: list[Size], value: Operand) -> Value:
    before = [0 - size for size in pad[::2]][::-1]
    start = [0] * (x.rank - len(before)) + before
    return x.pad(start, net.shape, net.constant(value, net.dtype))


def _doubles(x: Any, output_size: Any, scale_factors: Any) -> str | None:
    """Accept only scale factors 1, 2, 4 and 8, for which TensorRT picks PyTorch's pixels."""
    if scale_factors and all(isinstance(f, float) and f in (1, 2, 4, 8) for f in scale_factors):
        return None
    return "TensorRT's layer rounds coordinates its own way"


@converter(aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec, dtypes=FLOATS, check=_doubles)
def upsample_nearest(net: Network, x: Value, output_size: None, factors: list[float]) -> Value:
    return net.layer("resize", x, scales=[1, 1, *factors])
