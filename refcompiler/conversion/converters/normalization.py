"""Softmax and the norms."""

from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value, axes
from refcompiler.conversion.workarounds.table import SHORT_REDUCTION
from refcompiler.ir.ops import aten
from refcompiler.support.registry import FLOATS, converter


@converter(aten._softmax.default, dtypes=FLOATS)
def softmax(net: Network, x: Value, dim: int, half_to_float: bool) -> Value:
    x = x.to(net.dtype)
    return net.softmax(x.fusion_barrier() if net.needs("scaled-softmax", x) else x, dim)


def _fixed_width(x: torch.Tensor, normalized_shape: list[Any], *_: Any) -> str | None:
    """Decline short or dynamic normalized sizes, to avoid the "short-reduction" fault.

    Checks run before TensorRT is loaded, so this applies even to a library without the fault.
    """
    fits = all(isinstance(size, int) and size > SHORT_REDUCTION for size in normalized_shape)
    return (
        None if fits else f"TensorRT's layer needs fixed normalized sizes above {SHORT_REDUCTION}"
    )


@converter(aten.native_layer_norm.default, dtypes=FLOATS, results=1, check=_fixed_width)
def layer_norm(
    net: Network, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    if any(given is not None and given.dtype != x.dtype for given in (weight, bias)):
        x = x.widened()
    x = x.with_rank(max(x.rank, len(shape) + 1))
    scale, shift = (
        (Value(net, torch.full(shape, neutral)) if given is None else given)
        .to(x.dtype)
        .with_rank(x.rank)
        for given, neutral in ((weight, 1.0), (bias, 0.0))
    )
    kind = (
        "normalization_v2" if hasattr(net.definition, "add_normalization_v2") else "normalization"
    )
    result = net.layer(kind, x, scale, shift, axes(x, range(-len(shape), 0)), epsilon=eps)
    return result if result.rank == len(net.shape) else result.reshape(net.shape)


@converter(aten._native_batch_norm_legit_no_training.default, dtypes=FLOATS, results=1)
def batch_norm(
    net: Network,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Value:
    def per_channel(values: Value) -> Value:
        return values.widened().along(1, x.rank)

    scale = net.unary("RECIP", net.unary("SQRT", per_channel(variance) + eps))
    if weight is not None:
        scale = scale * per_channel(weight)
    result = (x.widened() - per_channel(mean)) * scale
    return result if bias is None else result + per_channel(bias)
