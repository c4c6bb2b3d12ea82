"""The decompositions that we use beyond PyTorch's Core ATen table."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from refcompiler.graphs import aten

# PyTorch has these, but leaves them out of the core table.
BORROWED = [
    aten._log_softmax,
    aten.addmm,
    aten.native_group_norm,
    aten.native_layer_norm,
]

OWN: dict[OpOverload, Callable[..., Any]] = {}


def _rewrites(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OWN.update(dict.fromkeys(ops, function))
        return function

    return register


@_rewrites(aten.batch_norm.default)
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
    """One op for inference on every device; PyTorch would pick a cuDNN one on the GPU."""
    if training:
        return NotImplemented
    statistics = (weight, bias, mean, variance, momentum, eps)
    return aten._native_batch_norm_legit_no_training(x, *statistics)[0]


@_rewrites(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@_rewrites(aten.alias.default, aten.detach.default)
def identity(x: Tensor) -> Tensor:
    return x


@_rewrites(aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
def adaptive_avg_pool2d(x: Tensor, output_size: list[int]) -> Any:
    if all(type(size) is int and size == 1 for size in output_size):
        return x.mean((-2, -1), keepdim=True)  # PyTorch's version restrides a channels-last result
    return torch._decomp.decomposition_table[aten._adaptive_avg_pool2d.default](x, output_size)


@_rewrites(aten.cat.default)
def cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """Drop empty operands, such as a cache that has nothing in it yet."""
    filled = [x for x in tensors if not any(type(size) is int and not size for size in x.shape)]
    if not filled or len(filled) == len(tensors):
        return NotImplemented
    dtype = torch.cat(tensors, dim).dtype
    return torch.cat([x.to(dtype) for x in filled], dim)


@_rewrites(aten.select_scatter.default)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    positions = torch.arange(x.shape[dim], device=x.device)
    chosen = positions == (index + x.shape[dim] if index < 0 else index)
    chosen = chosen.view([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())])
    return torch.where(chosen, source.unsqueeze(dim).to(x.dtype), x)


@_rewrites(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fused op that `nn.MultiheadAttention` becomes in inference."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2) for parts in projections)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == 1 else mask  # type 1 is per key
        scores = scores.masked_fill(hidden.bool(), float("-inf"))
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


@_rewrites(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    gain1: Tensor,
    shift1: Tensor,
    gain2: Tensor,
    shift2: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fused op that `nn.TransformerEncoderLayer` becomes in inference."""

    def attend(y: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        return multi_head_attention(y, y, y, width, heads, *weights, mask, False, False, mask_type)[
            0
        ]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, weight1, bias1)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), weight2, bias2)

    for block, gain, shift in ((attend, gain1, shift1), (feed_forward, gain2, shift2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
