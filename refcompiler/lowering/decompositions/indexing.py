"""Ops that pick or place elements, in terms of gathers, scatters and selects."""

from typing import Any

import torch
from torch import Tensor

from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes, positions, take


@decomposes(aten.alias.default, aten.detach.default)
def identity(x: Tensor) -> Tensor:
    return x


@decomposes(aten.cat.default)
def cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """Drop empty operands, such as a cache that has nothing in it yet."""
    filled = [x for x in tensors if not symbols.is_empty(x)]
    if not filled or len(filled) == len(tensors):
        return NotImplemented
    dtype = torch.cat(tensors, dim).dtype
    return torch.cat([x.to(dtype) for x in filled], dim)


@decomposes(aten.select_scatter.default)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    chosen = positions(x.shape[dim], x, dim) == (index + x.shape[dim] if index < 0 else index)
    return torch.where(chosen, source.unsqueeze(dim).to(x.dtype), x)


def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Tensor, Tensor]:
    top, left = max(-offset, 0), max(offset, 0)
    steps = positions(torch.sym_max(torch.sym_min(x.shape[dim1] - top, x.shape[dim2] - left), 0), x)
    return steps + top, steps + left


@decomposes(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, columns = _diagonal(x, offset, dim1, dim2)
    return x.movedim((dim1, dim2), (-2, -1))[..., rows, columns]


@decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    indices = [*[None] * (x.dim() - 2), *_diagonal(x, offset, dim1, dim2)]
    written = aten.index_put(x.movedim((dim1, dim2), (-2, -1)), indices, source.to(x.dtype))
    return written.movedim((-2, -1), (dim1, dim2))


@decomposes(aten.unfold.default)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return x.reshape(1)
    starts = positions((x.shape[dim] - size) // step + 1, x, -2) * step
    return take(x, dim, starts + positions(size, x)).movedim(dim % x.dim() + 1, -1)


@decomposes(aten.resize.default)
def resize(x: Tensor, size: list[int], **_: Any) -> Any:
    flat, count = x.reshape(-1), torch.Size(size).numel()
    if not x.is_contiguous() or count > len(flat):
        return NotImplemented  # the result depends on the memory behind the tensor
    return flat[:count].reshape(size)


@decomposes(aten.index_put.default)
def index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = value` as a `where`, if the value does not vary over the masked dimensions."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(symbols.is_empty(index) for _, index in given):
        return x
    (dim, mask), *others = given
    if others or mask.dtype != torch.bool:
        return NotImplemented
    trailing = x.dim() - dim - mask.dim()
    if not all(
        symbols.same_size(size, 1) for size in values.shape[: max(values.dim() - trailing, 0)]
    ):
        return NotImplemented
    values = values.reshape(values.shape[max(values.dim() - trailing, 0) :]).to(x.dtype)
    return torch.where(
        mask.reshape(*mask.shape, *[1] * trailing), x + values if accumulate else values, x
    )


@decomposes(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)
def scatter_nothing(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Any:
    return x if symbols.is_empty(index) else NotImplemented


@decomposes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, **options: bool
) -> Tensor:
    if x.dim():
        index = index.reshape(positions(index.numel(), x, dim).shape).expand(source.shape)
    return x.scatter_reduce(dim, index.long(), source, how, **options)


@decomposes(aten.take.default)
def take_flat(x: Tensor, index: Tensor) -> Tensor:
    return take(x.flatten(), 0, index.flatten()).reshape(index.shape)


@decomposes(aten.one_hot.default)
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    return (x.unsqueeze(-1) == positions(num_classes, x)).long()


@decomposes(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if symbols.is_empty(source):
        return x
    turns = (mask.flatten().cumsum(0) - 1).clamp(min=0).reshape(x.shape)
    # A source whose length depends on data may be empty, and every element reads from it.
    source = torch.cat([source.flatten(), source.new_zeros(1)])
    return torch.where(mask, take(source, 0, turns), x)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    ranked: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """PyTorch's own binary search, for all values at once."""
    ranked = ranked if sorter is None else ranked.gather(-1, sorter)
    dtype, size = torch.result_type(ranked, values), int(ranked.shape[-1])
    ranked = ranked.to(dtype)
    keys = values.to(dtype) if isinstance(values, Tensor) else ranked.new_full((), values)
    low = torch.zeros_like(keys, dtype=torch.int64)
    high = low + size
    for _ in range(size.bit_length()):
        middle = (low + high) // 2
        inside = middle.clamp(max=size - 1)
        probe = take_flat(ranked, inside) if ranked.dim() == 1 else ranked.gather(-1, inside)
        past = (probe > keys if right or side == "right" else probe >= keys) | (low == high)
        low, high = torch.where(past, low, middle + 1), torch.where(past, middle, high)
    return low.int() if out_int32 else low


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Tensor | float, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, values, **options)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int) -> Tensor:
    return searchsorted(repeats.cumsum(0), positions(output_size, repeats), right=True).to(
        repeats.dtype
    )


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor | None]:
    """Computes only the first result. The other three serve the backward pass."""
    rows, count = take(weight, 0, indices), offsets.shape[0] - include_last_offset
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    bags = (positions(indices.shape[0], indices, -2) >= offsets).sum(1) - 1
    # Padding indices go to an extra bag, which is then dropped.
    bags = torch.where(indices == padding_idx, count, bags)
    how = ("sum", "mean", "amax")[mode]
    pooled = weight.new_zeros(count + 1, weight.shape[1])
    return [index_reduce(pooled, 0, bags, rows, how, include_self=False)[:count], None, None, None]
