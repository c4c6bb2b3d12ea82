"""Norms and dropout, decomposed alike on every device. PyTorch would pick cuDNN ops on a GPU."""

from typing import Any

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
