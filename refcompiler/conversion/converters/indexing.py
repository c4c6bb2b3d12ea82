"""Ops that look elements up by index."""

from typing import Any

import torch

from refcompiler.conversion.network import Network, Value, product
from refcompiler.graphs import aten
from refcompiler.registry import converter


@converter(aten.embedding.default)
def embedding(net: Network, weight: Value, indices: Value, *_: Any) -> Value:
    return net.layer("gather", weight, indices, 0)


@converter(aten.index_select.default)
def index_select(net: Network, x: Value, dim: int, index: Value) -> Value:
    x = x.with_rank(max(x.rank, 1))
    return net.layer("gather", x, index.with_rank(1), dim % x.rank).reshape(net.shape)


@converter(aten.gather.default)
def gather(net: Network, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    rank = max(x.rank, 1)
    x, index, dim = x.with_rank(rank), index.with_rank(rank), dim % rank
    # PyTorch lets the index be smaller than the source in the other dimensions.
    for axis in range(rank):
        if axis != dim and (x.dims[axis] != index.dims[axis] or x.dims[axis] < 0):
            x = x.narrow(axis, 0, index.shape[axis])
    return net.layer("gather_v2", x, index, net.trt.GatherMode.ELEMENT, axis=dim).reshape(net.shape)


def _integer_indices(x: torch.Tensor, indices: list[torch.Tensor | None]) -> str | None:
    if any(index is not None and index.dtype == torch.bool for index in indices):
        return "the shape that a mask selects depends on tensor data"
    return None


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, check=_integer_indices)
def index(net: Network, x: Value, indices: list[Value | None]) -> Value:
    """Merge the indexed dimensions into one, and gather from it."""
    given = {dim: index.to(torch.int64) for dim, index in enumerate(indices) if index is not None}
    offset = None
    for dim, index in given.items():
        size = x.shape[dim]
        if index.constant is None or index.constant.min() < 0:
            index = net.where(index < 0, index + size, index)
        offset = index if offset is None else offset * size + index
    dims = list(given)
    # Adjacent indices replace their dimensions in place; separated ones move to the front.
    axis = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    rest = [dim for dim in range(x.rank) if dim not in given]
    if len(dims) > 1:
        kept = [x.shape[dim] for dim in rest]
        merged = [*kept[:axis], product(x.shape[dim] for dim in dims), *kept[axis:]]
        x = x.permute([*rest[:axis], *dims, *rest[axis:]]).reshape(merged)
    return net.layer("gather", x, offset, axis)
