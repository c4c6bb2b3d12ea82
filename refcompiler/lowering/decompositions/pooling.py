"""The pooling that TensorRT's layer lacks: adaptive, dilated, with indices or on integers.

A window is pooled one dimension at a time, the last first, by gathering its elements.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes, positions, take, widened
from refcompiler.torch_compat import pooling_output_shape

Windows = tuple[Tensor, Tensor]  # input indices, one row per window, and a mask of the valid ones


def _adaptive(x: Tensor, dim: int, count: int) -> Windows:
    size, cells = x.shape[dim], positions(count, x, -2)
    places = cells * size // count + positions((size + count - 1) // count + 1, x)
    return places, places * count < (cells + 1) * size


def _gathered(x: Tensor, dim: int, windows: Windows, outside: float) -> Tensor:
    """Gather the windows along the negative `dim`: windows at `dim - 1`, elements at `dim`."""
    places, inside = windows
    elements = take(x, dim, places.clamp(0, x.shape[dim] - 1))
    return torch.where(inside.reshape(*inside.shape, *[1] * (-1 - dim)), elements, outside)


def _maxima(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its index: as in PyTorch, the last NaN or the first maximum."""
    area = x.shape[-len(windows) :]
    index = positions(math.prod(area), x).reshape(area).expand(x.shape)
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    beyond = torch.iinfo(torch.int64).max
    for dim in range(-1, -len(windows) - 1, -1):
        elements = _gathered(x, dim, windows[dim], least)
        places = _gathered(index, dim, windows[dim], beyond)
        x = elements.amax(dim)
        first = torch.where(elements == x.unsqueeze(dim), places, beyond).amin(dim)
        index = torch.where(x.isnan(), torch.where(elements.isnan(), places, 0).amax(dim), first)
    return x, index


def _max_pool(
    count: int,
    x: Tensor,
    size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    windows = []
    for dim in range(-count, 0):
        taps, step, pad, gap = (
            values[dim % len(values)] for values in (size, stride or size, padding, dilation)
        )
        if pad and gap > 1 and symbols.largest(x.shape[dim]) < gap:
            return NotImplemented  # a window may hold no element, and then has no index
        cells = pooling_output_shape(x.shape[dim], taps, pad, step, gap, ceil_mode)
        places = positions(cells, x, -2) * step - pad + positions(taps, x) * gap
        windows.append((places, (places >= 0) & (places < x.shape[dim])))
    return _maxima(x, windows)


def _adaptive_max_pool(x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    dims = enumerate(output_size, start=-len(output_size))
    return _maxima(x, [_adaptive(x, dim, count) for dim, count in dims])


def _adaptive_avg_pool(x: Tensor, output_size: list[int]) -> Tensor:
    dims = range(-len(output_size), 0)
    if all(symbols.same_size(count, 1) for count in output_size):
        return x.mean(tuple(dims), keepdim=True)
    pairs = [(x.shape[dim], output_size[dim]) for dim in dims]
    if not symbols.symbols_in(pairs) and all(size % count == 0 for size, count in pairs):
        pool = getattr(aten, f"avg_pool{len(dims)}d")
        return pool(x, [size // count for size, count in pairs])
    result = widened(x)
    for dim in reversed(dims):
        windows = _adaptive(x, dim, output_size[dim])
        areas = windows[1].sum(1).reshape(output_size[dim], *[1] * (-1 - dim))
        result = _gathered(result, dim, windows, 0).sum(dim) / areas
    return result.to(x.dtype)


for _count in (2, 3):
    decomposes(getattr(aten, f"max_pool{_count}d_with_indices").default)(
        functools.partial(_max_pool, _count)
    )
    decomposes(getattr(aten, f"adaptive_max_pool{_count}d").default)(_adaptive_max_pool)
    for _prefix in ("", "_"):
        decomposes(getattr(aten, f"{_prefix}adaptive_avg_pool{_count}d").default)(
            _adaptive_avg_pool
        )
