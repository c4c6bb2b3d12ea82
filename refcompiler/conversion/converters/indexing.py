"""Ops that look elements up by index."""

from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value, product
from refcompiler.ir.ops import aten
from refcompiler.support.registry import converter


def _defined(index: Value, x: Value, dim: int) -> Value:
    """Move negative indices past the end of a dynamic dimension, where a gather reads zero.

    PyTorch raises for them, which an engine cannot. But left as they are they could read any
    memory, since TensorRT defines them only for a dimension of fixed size.
    """
    if x.dims[dim] >= 0 or (index.constant is not None and (index.constant >= 0).all()):
        return index
    return x.net.where(index < 0, x.net.constant(x.shape[dim], index.dtype), index)


@converter(aten.embedding.default)
def embedding(net: Network, weight: Value, indices: Value, *_: Any) -> Value:
    return weight.take(_defined(indices, weight, 0))


@converter(aten.index_select.default)
def index_select(net: Network, x: Value, dim: int, index: Value) -> Value:
    x = x.with_rank(max(x.rank, 1))
    return x.take(_defined(index.with_rank(1), x, dim), dim).reshape(net.shape)


@converter(aten.gather.default)
def gather(net: Network, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    rank = max(x.rank, 1)
    x, index, dim = x.with_rank(rank), index.with_rank(rank), dim % rank
    # PyTorch lets the index be smaller than the source in the other dimensions.
    for axis in range(rank):
        if axis != dim and (x.dims[axis] != index.dims[axis] or x.dims[axis] < 0):
            x = x.narrow(axis, 0, index.shape[axis])
    index = _defined(index, x, dim)
    return net.layer("gather_v2", x, index, net.trt.GatherMode.ELEMENT, axis=dim).reshape(net.shape)


def integer_indices(x: torch.Tensor, indices: list[torch.Tensor | None], *_: Any) -> str | None:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return "the shape that a mask selects depends on tensor data"
    return None


class Selection:
    """Advanced indices as flat `offsets` into the indexed dimensions, merged into one."""

    def __init__(self, net: Network, x: Value, indices: list[Value | None]) -> None:
        self.dims = [dim for dim, index in enumerate(indices) if index is not None]
        self.rest = [dim for dim in range(x.rank) if dim not in self.dims]
        # Adjacent indices replace their dimensions in place; separated ones move to the front.
        self.axis = self.dims[0] if self.dims[-1] - self.dims[0] == len(self.dims) - 1 else 0
        self.size = product(x.shape[dim] for dim in self.dims)
        for dim, index in enumerate(indices):
            if index is None:
                continue
            index, size = index.to(torch.int64), x.shape[dim]
            if index.constant is None or index.constant.min() < 0:
                index = net.where(index < 0, index + size, index)
            self.offsets: Value = index if dim == self.dims[0] else self.offsets * size + index


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, check=integer_indices)
def index(net: Network, x: Value, indices: list[Value | None]) -> Value:
    chosen = Selection(net, x, indices)
    if len(chosen.dims) > 1:
        before, after = chosen.rest[: chosen.axis], chosen.rest[chosen.axis :]
        merged = [*(x.shape[dim] for dim in before), chosen.size, *(x.shape[dim] for dim in after)]
        x = x.permute([*before, *chosen.dims, *after]).reshape(merged)
    return x.take(_defined(chosen.offsets, x, chosen.axis), chosen.axis)
