"""Arithmetic ops that are simpler to write in other ATen ops than in TensorRT layers."""

from typing import Any

import torch
from torch import Tensor

from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes, positions, widened
from refcompiler.torch_compat import decomposition_table


@decomposes(aten.fmax.default)
def fmax(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x > other) | other.isnan(), x, other)


@decomposes(aten.fmin.default)
def fmin(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x < other) | other.isnan(), x, other)


@decomposes(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    wide, power = widened(x), 10.0 ** abs(decimals)
    if decimals >= 0:
        return ((wide * power).round() / power).to(x.dtype)
    # An engine multiplies by the reciprocal, and so misses a tie such as 6500 / 1000.
    near = (wide / power).round()
    rest = wide - near * power
    near = torch.where(rest.abs() == power / 2, (near + rest.sign() / 2).round(), near)
    return (near * power).to(x.dtype)


@decomposes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0) * torch.pi).to(aten.angle(x).dtype)


@decomposes(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return (x * widened(exponent).exp2()).to(aten.ldexp(x, exponent).dtype)


@decomposes(aten.mm.default, aten.bmm.default)
def integer_matmul(left: Tensor, right: Tensor) -> Any:
    if left.is_floating_point():
        return NotImplemented
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2, dtype=left.dtype)


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@decomposes(aten.bilinear.default)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (left.unsqueeze(-1) * right.unsqueeze(-2)).flatten(-2)
    return aten.linear(pairs, weight.flatten(1), bias)


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, order: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """In torch 2.11, PyTorch's decomposition keeps a negative dimension whose size is 1."""
    dim = dim and [each % max(x.dim(), 1) for each in dim]
    return decomposition_table[aten.linalg_vector_norm.default](x, order, dim, *args, **kwargs)


@decomposes(aten.cdist.default, aten._cdist_forward.default)
def cdist(left: Tensor, right: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    """Computed from differences. PyTorch's matmul formula would cancel badly at TF32 precision."""
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, -1)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = aten.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes(aten.multilabel_margin_loss.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """PyTorch's own decomposition also counts the labels from the -1 that ends a row of them."""
    scores, labels = torch.atleast_2d(widened(x), target)
    counts = (labels < 0).cumsum(-1).unsqueeze(-1) == 0
    is_label = ((labels.unsqueeze(-1) == positions(scores.shape[-1], x)) & counts).any(1, True)
    margins = 1 - scores.gather(-1, labels.clamp(min=0)).unsqueeze(-1) + scores.unsqueeze(1)
    losses = torch.where(counts & ~is_label, margins.relu(), 0).sum((1, 2)) / scores.shape[-1]
    loss = (losses.reshape(x.shape[:-1]), losses.mean(), losses.sum())[reduction]
    return loss.to(x.dtype)


def _scan(x: Tensor, dim: int, combine: Any) -> Tensor:
    """A running `combine`, in logarithmically many steps."""
    for shift in (
        1 << step for step in range(int(x.shape[dim] - 1).bit_length() if x.dim() else 0)
    ):
        rest = x.shape[dim] - shift
        later = combine(x.narrow(dim, 0, rest), x.narrow(dim, shift, rest))
        x = torch.cat([x.narrow(dim, 0, shift), later], dim)
    return x


@decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _scan(widened(x.to(dtype)), dim, torch.mul).to(dtype)


@decomposes(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(widened(x), dim, torch.logaddexp).to(x.dtype)


def _running_extreme(x: Tensor, dim: int, combine: Any) -> tuple[Tensor, Tensor]:
    """The index is that of the last element to equal the extreme so far."""
    x = x.reshape(x.shape or [1])
    values = _scan(x, dim, combine)
    records = torch.where((x == values) | x.isnan(), positions(x.shape[dim], x, dim), 0)
    return values, _scan(records, dim, torch.maximum)


for _op, _combine in ((aten.cummax.default, torch.maximum), (aten.cummin.default, torch.minimum)):
    decomposes(_op)(
        lambda x, dim, combine=_combine: [
            y.reshape(x.shape) for y in _running_extreme(x, dim, combine)
        ]
    )


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    ranked = x.topk(k, dim, largest=False)
    if x.dim() == 0:
        return ranked
    return [part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in ranked]


@decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    middle = kthvalue(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)
    largest = x.max(dim, keepdim)  # a NaN, if there is one
    return [torch.where(largest[0].isnan(), *pair) for pair in zip(largest, middle, strict=True)]


@decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return median(x.flatten(), 0)[0]
