"""Norms and dropout, decomposed alike on every device. PyTorch would pick cuDNN ops on a GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes, widened


@decomposes(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    # Eager takes any shape that has one element for each channel.
    weight, bias, mean, variance = (
        t if t is None or t.dim() == 1 else t.flatten() for t in (weight, bias, mean, variance)
    )
    if not training:
        statistics = (weight, bias, mean, variance, momentum, eps)
        return aten._native_batch_norm_legit_no_training(x, *statistics)[0]
    if mean is None and variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)[0]
    return NotImplemented


@decomposes(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if not use_input_stats:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    return aten.group_norm(x, x.shape[1], weight, bias, eps)


@decomposes(aten.native_group_norm.default)
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = widened(x).reshape(batch, groups, channels // groups, area)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result = ((grouped - mean) * scale).reshape(x.shape)
    per_channel = (channels, *[1] * (x.dim() - 2))
    result = result if weight is None else result * weight.reshape(per_channel)
    result = result if bias is None else result + bias.reshape(per_channel)
    return result.to(x.dtype), mean.flatten(1).to(x.dtype), scale.flatten(1).to(x.dtype)


@decomposes(aten.group_norm.default)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    batch, channels, *rest = x.shape
    return native_group_norm(x, weight, bias, batch, channels, math.prod(rest), groups, eps)[0]


@decomposes(
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)
def dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@decomposes(aten.rrelu.default)
def rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Any:
    return NotImplemented if training else aten.leaky_relu(x, (lower + upper) / 2)


@decomposes(aten.renorm.default)
def renorm(x: Tensor, p: float, dim: int, limit: float) -> Tensor:
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    norms = aten.linalg_vector_norm(widened(x), p, others, True)
    return (x * aten.where(norms > limit, limit / (norms + 1e-7), 1)).to(x.dtype)
