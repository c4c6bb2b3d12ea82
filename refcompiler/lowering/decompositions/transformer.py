"""The fused ops that PyTorch's transformer modules become in inference."""

import torch.nn.functional as F
from torch import Tensor

from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes


@decomposes(aten._native_multi_head_attention.default)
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


@decomposes(aten._transformer_encoder_layer_fwd.default)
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
