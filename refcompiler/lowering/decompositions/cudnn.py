"""The cuDNN ops that PyTorch chooses on a GPU, as the ops that every device has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refcompiler import torch_compat
from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import Decomposition, decomposes


def _convolution(
    x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: bool
) -> Tensor:
    return _biased(x, weight, None, stride, padding, dilation, groups)


def _transposed(
    x: Tensor, weight: Tensor, padding: Any, extra: Any, stride: Any, dilation: Any, *rest: Any
) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, rest[0])


def _biased(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, groups = settings
    extra = [0] * len(stride)
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, extra, groups)


def _add_relu(x: Tensor, weight: Tensor, z: Tensor, alpha: float | None, *rest: Any) -> Tensor:
    return _biased(x, weight, *rest).add(z, alpha=1 if alpha is None else alpha).relu()


_PORTABLE: dict[Any, Decomposition] = {
    aten.cudnn_grid_sampler.default: lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    aten.cudnn_affine_grid_generator.default: lambda theta, *size: F.affine_grid(
        theta, list(size), True
    ),
    aten.cudnn_convolution.default: _convolution,
    aten.cudnn_convolution_transpose.default: _transposed,
    aten.cudnn_convolution_relu.default: lambda *arguments: _biased(*arguments).relu(),
    aten.cudnn_convolution_add_relu.default: _add_relu,
}
for _op, _function in _PORTABLE.items():
    decomposes(_op)(_function)
    # PyTorch has no rule for their results' shapes. It finds a fixed shape by running the real
    # kernel, and fails on a dynamic one, even if the op only stands behind `grid_sample`.
    if not torch_compat.has_kernel(_op, "Meta"):
        torch.library.register_fake(_op, _function)


@decomposes(aten.cudnn_batch_norm.default)
def batch_norm(x: Tensor, *arguments: Any) -> Any:
    *statistics, training, momentum, eps = arguments
    if training:
        return NotImplemented
    return *aten._native_batch_norm_legit_no_training(x, *statistics, momentum, eps), None
