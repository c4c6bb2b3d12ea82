"""Interpolation and grid sampling, as weighted gathers at PyTorch's own coordinates."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refcompiler.ir import symbols
from refcompiler.ir.ops import aten
from refcompiler.lowering.decompositions.table import decomposes, positions, take, widened

Taps = list[tuple[Tensor, Tensor]]  # the input coordinates to read, each with its weight


def _linear(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [(low, 1 - (coordinate - low)), (low + 1, coordinate - low)]


def _keys(gap: Tensor, a: float) -> Tensor:
    """Keys' cubic kernel."""
    near = ((a + 2) * gap - (a + 3)) * gap * gap + 1
    return torch.where(gap < 1, near, (((gap - 5) * gap + 8) * gap - 4) * a * (gap < 2))


def _cubic(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [
        (low + shift, _keys((coordinate - low - shift).abs(), -0.75)) for shift in (-1, 0, 1, 2)
    ]


def _antialiased(is_cubic: bool, centres: Tensor, scale: Tensor, size: int, stretch: float) -> Taps:
    """Taps of a kernel widened by the downscale factor, normalised over the in-bounds pixels."""
    reach = math.ceil((1 + is_cubic) * max(stretch, 1))
    taps = []
    for shift in range(-reach, reach + 1):
        at = centres.floor() + shift
        gap = ((at - centres + 0.5) / scale.clamp(min=1)).abs()
        weight = _keys(gap, -0.5) if is_cubic else (1 - gap).clamp(min=0)
        taps.append((at, weight * ((at >= 0) & (at < size))))
    total = functools.reduce(torch.add, [weight for _, weight in taps])
    return [(at, weight / total) for at, weight in taps]


def _resize(
    mode: str, x: Tensor, sizes: Sequence[int], aligned: bool, factors: Sequence[float | None]
) -> Any:
    is_nearest = mode.startswith("nearest")
    if not (is_nearest or x.is_floating_point()):
        return NotImplemented  # PyTorch has fixed-point kernels for these
    result, dtype = x if is_nearest else widened(x), torch.promote_types(x.dtype, torch.float32)
    for dim in reversed(range(2, x.dim())):
        old, new, factor = x.shape[dim], sizes[dim - 2], factors[dim - 2]
        unchanged = symbols.same_size(old, new)
        is_single = symbols.same_size(old, 1)
        if unchanged and (factor in (None, 1) or aligned or is_single):
            continue
        # If a size stays the same or doubles, some of PyTorch's kernels ignore the scale factor and
        # others do not. So only the kernel itself gives eager's result.
        doubled = is_nearest and factor not in (None, 2) and symbols.same_size(2 * old, new)
        if unchanged or (doubled and not is_single):
            raise NotImplementedError(f"its scale factor of {factor} keeps or doubles a size")
        steps = positions(new, x).to(dtype)
        if aligned:
            scale = steps.new_full((), old - 1) / steps.new_full((), new - 1).clamp(min=1)
        elif factor:
            scale = steps.new_full((), 1 / factor)
        else:
            # CUDA would divide by a Python number through its reciprocal, which rounds differently.
            scale = steps.new_full((), old) / steps.new_full((), new)
        if is_nearest:
            places = (steps + 0.5 if mode.endswith("exact") else steps) * scale
            result = take(result, dim, places.long().clamp(max=old - 1))
            continue
        centres = steps * scale if aligned else (steps + 0.5) * scale - 0.5
        if mode.startswith("antialiased"):
            stretch = (
                (old - 1) / max(new - 1, 1) if aligned else 1 / factor if factor else old / new
            )
            taps = _antialiased("cubic" in mode, (steps + 0.5) * scale, scale, old, stretch)
        else:
            taps = _cubic(centres) if mode == "cubic" else _linear(centres.clamp(min=0))
        shape = [new, *[1] * (x.dim() - 1 - dim)]
        terms = [
            take(result, dim, at.long().clamp(0, old - 1)) * w.reshape(shape) for at, w in taps
        ]
        result = functools.reduce(torch.add, terms)
    return result.to(x.dtype)


def _upsample(op: Any, mode: str, x: Tensor, *arguments: Any) -> Any:
    """Parse any overload's arguments: sizes, `align_corners` if it has one, then scale factors."""
    rest = list(arguments[1:])
    aligned = not mode.startswith("nearest") and rest.pop(0)
    factors = (rest[0] or []) if op is op.overloadpacket.vec else rest
    return _resize(mode, x, op(x, *arguments).shape[2:], aligned, [*factors, None, None, None])


for _mode, _names in {
    "nearest": [f"upsample_nearest{count}d" for count in (1, 2, 3)],
    "nearest-exact": [f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    "cubic": ["upsample_bicubic2d"],
    "antialiased": ["_upsample_bilinear2d_aa"],
    "antialiased-cubic": ["_upsample_bicubic2d_aa"],
}.items():
    for _op in (
        getattr(getattr(aten, name), kind) for name in _names for kind in ("vec", "default")
    ):
        decomposes(_op)(functools.partial(_upsample, _op, _mode))


_BILINEAR, _NEAREST, _BICUBIC = _ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(coordinate: Tensor, size: int, padding: int, aligned: bool) -> Tensor:
    if padding == _REFLECTION:
        edge, span = (0.0, size - 1) if aligned else (-0.5, size)
        span = coordinate.new_full((), span).clamp(min=1)  # type: ignore[assignment]
        distance = (coordinate - edge).abs()
        distance = distance - (distance / (2 * span)).floor() * (2 * span)
        coordinate = torch.where(distance > span, 2 * span - distance, distance) + edge
    return coordinate if padding == _ZEROS else coordinate.clamp(0, size - 1)


@decomposes(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    per_dim, sizes = [], x.shape[2:]
    for size, unit in zip(sizes, reversed(widened(grid).unbind(-1)), strict=True):
        at = (unit + 1) / 2 * (size - 1) if aligned else ((unit + 1) * size - 1) / 2
        if mode == _BICUBIC:
            per_dim.append([(_padded(tap, size, padding, aligned), w) for tap, w in _cubic(at)])
        else:
            at = _padded(at, size, padding, aligned)
            per_dim.append([(at.round(), torch.ones_like(at))] if mode == _NEAREST else _linear(at))
    pixels = widened(x).movedim(1, -1)
    batch, terms = positions(x.shape[0], x, 1 - grid.dim()), []
    for corner in itertools.product(*per_dim):
        places = [(at, size) for (at, _), size in zip(corner, sizes, strict=True)]
        inside = functools.reduce(torch.logical_and, [(at >= 0) & (at < n) for at, n in places])
        weight = functools.reduce(torch.mul, [weight for _, weight in corner])
        values = aten.index(pixels, [batch, *(at.long().clamp(0, n - 1) for at, n in places)])
        terms.append(torch.where(inside.unsqueeze(-1), values * weight.unsqueeze(-1), 0))
    return functools.reduce(torch.add, terms).movedim(-1, 1).to(x.dtype)
