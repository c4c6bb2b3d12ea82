"""Keeps one copy of each weight that modules pass to engines or to PyTorch's ops.

Weights are matched by their values, so the prefill and the decoding step of a model find each
other's, whichever frontend compiled them, and so do two modules that were loaded from files.
"""

import threading
import weakref
from collections.abc import Hashable

import torch

from refcompiler.ir import quantized
from refcompiler.support.registry import FLOATS

_POOLED = FLOATS | quantized.DTYPES | {torch.int32}  # PyTorch packs 4-bit weights as int32
_pool: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def own_copy(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy that later writes to the model do not reach. Nothing may write to it."""
    copy = weight.to(device, copy=True)
    if copy.dim() < 2 or copy.layout != torch.strided or copy.dtype not in _POOLED:
        return copy
    total = float((copy if copy.itemsize > 1 else _bytes(copy)).sum(dtype=torch.float32)).hex()
    with _lock:
        known = _pool.setdefault((copy.device, copy.dtype, copy.shape, copy.stride(), total), copy)
    return known if known is copy or torch.equal(_bytes(known), _bytes(copy)) else copy


def _bytes(dense: torch.Tensor) -> torch.Tensor:
    """Unlike numbers, bytes tell -0.0 from 0.0, and match a NaN."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
