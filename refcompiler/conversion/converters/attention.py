"""Scaled dot-product attention, in the form that TensorRT fuses into one kernel."""

import functools
import math
from typing import Any

import torch

from refcompiler.conversion.converters.linear import multiply
from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Size, Value
from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter
from refcompiler.torch_compat import OpOverload, schema

# PyTorch adds the mask in float32, where a number above this leaves nothing of a score.
_SWAMPS_SCORES = 2.0**24
_BLOCK = 128  # keys
_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")


def _check(
    query: Any, key: Any, value: Any, mask: Any, dropout_p: Any, is_causal: bool, *_: Any
) -> str | None:
    if mask is not None and is_causal:
        return "has both a mask and is_causal"
    return _fixed_head_size(query)


def _fixed_head_size(query: Any, *_: Any) -> str | None:
    return None if isinstance(query.shape[-1], int) else "the head size is dynamic"


@converter(aten.scaled_dot_product_attention.default, dtypes=FLOATS, is_matmul=True, check=_check)
def attention(
    net: Network,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    is_step = _is_decoding_step(query, key, value)
    if enable_gqa and not is_step:
        key, value = (_share_heads(x, query.shape[-3]) for x in (key, value))
    if net.writes_out_softmax(key.dims[-2]):  # so no fused kernel holds the scores in float32
        query, key = query.widened(), key.widened()
    # Scaling first keeps the scores inside float16's range.
    query = query * (query.dims[-1] ** -0.5 if scale is None else scale)
    if is_step:  # the query heads that share a key head become rows, so no key is repeated
        rows = query.reshape([*key.shape[:2], query.dims[1] // key.dims[1], query.dims[3]])
        scores = multiply(net, rows, key, True).reshape([*query.shape[:3], key.dims[2]])
    else:
        scores = multiply(net, query, key, transpose_right=True)
    attends = None
    if is_causal:
        scores = scores + _causal_bias(net, query.shape[-2], key.shape[-2], scores.dtype)
    elif mask is not None:
        if mask.dtype == torch.float32:  # it may hold more than half precision can
            scores = scores.widened()
        if (mask, scores.dtype) not in net.memo:
            net.memo[mask, scores.dtype] = _bias(net, mask, scores.dtype)
        bias, attends = net.memo[mask, scores.dtype]
        scores = scores if bias is None else scores + bias
    weights = net.softmax(scores, -1).to(value.dtype)
    result = (_multiply_by_blocks if is_step else multiply)(net, weights, value)
    return result if attends is None else net.where(attends, result, 0)


def _is_decoding_step(query: Value, key: Value, value: Value) -> bool:
    """Whether one token of grouped heads attends to a long cache.

    TensorRT's fused kernel then reads each head's keys in one thread block, and most of the GPU is
    idle.
    """
    if {query.rank, key.rank, value.rank} != {4} or -1 in query.dims[1:] + key.dims + value.dims:
        return False
    (batch, heads, rows, _), (_, own, length, _) = query.dims, key.dims
    is_grouped = key.dims[:3] == value.dims[:3] and batch == key.dims[0] and heads > own
    return is_grouped and rows == 1 and length >= 4 * _BLOCK and not length % _BLOCK


def _multiply_by_blocks(net: Network, weights: Value, value: Value) -> Value:
    """`weights @ value` for a decoding step, summed over blocks of keys that run side by side."""
    (batch, own, length, width), heads = value.dims, weights.dims[1]
    blocks = weights.reshape([batch, own, heads // own, length // _BLOCK, _BLOCK])
    value = value.reshape([batch, own, length // _BLOCK, _BLOCK, width])
    parts = multiply(net, blocks.permute([0, 1, 3, 2, 4]), value).widened()
    return net.reduce("SUM", parts, [2], False).to(value.dtype).reshape([batch, heads, 1, width])


def _kernel(op: OpOverload, net: Network, query: Value, key: Value, *rest: Any) -> Value:
    """One of PyTorch's own attention kernels. Its other results serve the backward pass."""
    given = dict(zip((x.name for x in schema(op).arguments[2:]), rest, strict=True))
    mask, is_causal = given.get("attn_bias", given.get("attn_mask")), given["is_causal"]
    # The GPU's flash kernel lines the last query up with the last key; the others, the first.
    lags = op is aten._scaled_dot_product_flash_attention.default and not symbols.same_size(
        net.examples[0].shape[-2], net.examples[1].shape[-2]
    )
    if is_causal and (lags or mask is not None):
        rows, columns = query.shape[-2], key.shape[-2]
        hidden = net.iota(columns) > net.iota(rows).reshape([rows, 1]) + (columns - rows) * lags
        mask, is_causal = ~hidden if mask is None else net.where(hidden, -math.inf, mask), False
    return attention(net, query, key, given["value"], mask, 0, is_causal, given["scale"], True)


for _name in _KERNELS:
    _op = getattr(aten, f"_scaled_dot_product_{_name}").default
    converter(_op, dtypes=FLOATS, is_matmul=True, results=1, check=_fixed_head_size)(
        functools.partial(_kernel, _op)
    )


def _share_heads(x: Value, heads: Size) -> Value:
    """Repeat key or value heads to match the query's count, for grouped-query attention."""
    *batch, own, length, width = x.shape
    if isinstance(own, int) and own == heads:
        return x
    grouped = x.reshape([*batch, own, 1, length, width])
    repeated = grouped.expand([*batch, own, heads // own, length, width])
    return repeated.reshape([*batch, heads, length, width])


def _causal_bias(net: Network, rows: Size, columns: Size, dtype: torch.dtype) -> Value:
    key = ("causal", rows, columns, dtype)
    if key not in net.memo:
        hidden = net.iota(columns) > net.iota(rows).reshape([rows, 1])
        net.memo[key] = net.where(hidden, net.constant(-math.inf, dtype), 0)
    return net.memo[key]


def _bias(net: Network, mask: Value, dtype: torch.dtype) -> tuple[Value | None, Value | None]:
    """A mask as an additive bias, and which rows attend to any key. Each is None if not needed.

    PyTorch returns zeros for a row that is masked whole, where a softmax would give NaN.

    In half precision each row is shifted so that its peak is 0, which a softmax ignores. Otherwise
    a row full of `finfo.min` or -10,000 would overflow, or round its scores away.
    """
    mask = mask.with_rank(max(mask.rank, 1))
    is_bool = mask.dtype == torch.bool
    shifts = not is_bool and dtype != torch.float32
    if (known := mask.constant) is not None:
        known = torch.where(known, 0.0, -math.inf) if is_bool else known
        if shifts:
            top = known.float().amax(-1, keepdim=True)
            known = known.float() - torch.where(top.abs() < _SWAMPS_SCORES, top, 0)
        if not known.any():
            return None, None
        if (known != -math.inf).any(-1).all():
            return Value(net, known.to(dtype)), None
    attends = net.any(mask if is_bool else ~mask.equals(-math.inf), [-1], keepdim=True)
    if shifts:
        peak = net.reduce("MAX", mask.widened(), [-1], keepdim=True)
        mask = mask.widened() - net.where(abs(peak) < _SWAMPS_SCORES, peak, 0)
    bias = net.where(mask, 0, net.constant(-math.inf, dtype)) if is_bool else mask.to(dtype)
    return net.where(attends, bias, 0), attends
