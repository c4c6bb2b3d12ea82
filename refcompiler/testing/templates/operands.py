"""The operands of a template, and the layouts and kinds of values that they can be given."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.testing.cases import Random

Shape = tuple[int, ...]


def _transposed(shape: Shape) -> tuple[Shape, str]:
    return shape[::-1], f".permute{tuple(range(len(shape)))[::-1]}"


def _channels_last(shape: Shape) -> tuple[Shape, str]:
    return (shape[0] + 1, *shape[2:], shape[1]), "[1:].movedim(-1, 1)"


def _channel_slice(shape: Shape) -> tuple[Shape, str]:
    return (shape[0], *shape[2:], shape[1] + 3), "[..., 1:-2].movedim(-1, 1)"


def _offset(shape: Shape) -> tuple[Shape, str]:
    return (shape[0] + 1, *shape[1:]), "[1:]"


def _sliced(shape: Shape) -> tuple[Shape, str]:
    return (*shape[:-1], shape[-1] + 3), "[..., 2:-1]"


def _stepped(shape: Shape) -> tuple[Shape, str]:
    return (*shape[:-1], 2 * shape[-1]), "[..., 1::2]"


def _expanded(shape: Shape) -> tuple[Shape, str]:
    dim = max(len(shape) - 2, 0)
    return (*shape[:dim], 1, *shape[dim + 1 :]), f".expand({shape})"


# Each gives the shape of a dense tensor, and the source of a view of it that has the wanted shape.
# Beside each is the least rank at which it differs from the others.
LAYOUTS: dict[str, tuple[Callable[[Shape], tuple[Shape, str]], int]] = {
    "transposed": (_transposed, 2),
    "channels_last": (_channels_last, 3),  # with a storage offset
    "sliced": (_sliced, 1),  # rows that are dense, with gaps between them
    "stepped": (_stepped, 1),
    "expanded": (_expanded, 1),
    "offset": (_offset, 1),
    "channel_slice": (_channel_slice, 3),  # some channels of a channels_last tensor
}


def laid_out(shape: Shape, layout: str | None) -> tuple[Shape, str]:
    """The dense shape and the view for a layout. Where the rank is too low, a stepped one."""
    if layout is None or not shape:
        return shape, ""
    function, least_rank = LAYOUTS[layout]
    return (function if len(shape) >= least_rank else _stepped)(shape)


def _sprinkled(x: torch.Tensor, *values: tuple[float, float]) -> torch.Tensor:
    """Put each value in about the given share of places. The digits of `x` choose the places."""
    chance, result, taken = (x.double() * 997).remainder(1), x, 0.0
    for value, share in values:
        result = result.masked_fill((chance >= taken) & (chance < taken + share), value)
        taken += share
    return result


# Each turns standard normal floats into other values.
FLOAT_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs() - 0.25,
    "positive": lambda x: x.abs() + 0.25,
    "ties": lambda x: (x * 2).round() / 2,  # with zeros, and halves that round either way
    "whole": lambda x: (x * 4).round(),
    "wide": lambda x: x * 40,
    "tiny": lambda x: x / 512,  # at which an epsilon matters
    "large-mean": lambda x: x + (1000 if x.itemsize > 2 else 30),
    "nan": lambda x: _sprinkled(x, (math.nan, 0.15)),
    "infinite": lambda x: _sprinkled(x, (math.inf, 0.1), (-math.inf, 0.1), (0.0, 0.1), (-0.0, 0.1)),
    "minus-infinity": lambda x: _sprinkled(x, (-math.inf, 0.8)),  # often whole rows and windows
}


def _integer_range(dtype: torch.dtype, values: str) -> tuple[int, int]:
    if dtype == torch.bool:
        return {"negative": (0, 1), "positive": (1, 2)}.get(values, (0, 2))
    limits = torch.iinfo(dtype)
    # "wide" is all of a short integer, and beyond what float32 holds exactly for the others.
    most = min(limits.max, 2**55 if dtype == torch.int64 else 2**27) if values == "wide" else 9
    low = 1 if values == "positive" else max(limits.min, -most - 1)
    return low, 0 if values == "negative" and low < 0 else most + 1


@dataclasses.dataclass(frozen=True)
class Operand:
    """One tensor of a template. docs/templates.md describes the fields."""

    shape: Shape
    role: str = "input"  # or "parameter" or "buffer"
    dtype: torch.dtype | None = None  # by default, the case's
    within: tuple[float, float] | None = None
    values: str | None = None  # by default, those of the call
    layout: str | None = None  # of the argument itself, before any view in the graph
    nonzero: bool = False
    distinct: bool = False  # along the last dimension for indices, and everywhere for floats

    def __post_init__(self) -> None:
        # Moving a module casts its weights, and closes the gaps of any other layout.
        is_dense = self.layout in (None, "transposed", "channels_last")
        is_plain = not (self.dtype or self.values or self.nonzero or self.distinct)
        if self.role != "input" and not (is_dense and is_plain):
            raise ValueError(
                f"a {self.role} takes only `within`, and the layout transposed or channels_last"
            )

    def spec(self, dtype: torch.dtype, values: str, view_layout: str | None) -> Random:
        """How to draw it. With a `view_layout`, how to draw the tensor that the graph views."""
        dtype, values = self.dtype or dtype, self.values or values
        shape, view = laid_out(self.shape, self.layout or view_layout)
        within = self.within
        if within is None and not (dtype.is_floating_point or dtype.is_complex):
            within = _integer_range(dtype, values)
        rework = functools.partial(self._rework, values, view if self.layout else "")
        return Random(*shape, dtype=dtype, within=within, then=rework)

    def _rework(self, values: str, view: str, x: torch.Tensor) -> torch.Tensor:
        if self.distinct and x.is_floating_point():
            ranks = x.flatten().argsort(stable=True).view_as(x)
            x = (ranks - x.numel() // 2).to(x.dtype) / 8
        elif self.distinct:
            assert self.within is not None
            seed = torch.Generator().manual_seed(int(x.sum()) + x.numel())
            keys = torch.rand(*x.shape[:-1], int(self.within[1] - self.within[0]), generator=seed)
            x = (keys.argsort()[..., : x.shape[-1]] + int(self.within[0])).to(x).contiguous()
        elif x.is_floating_point() and self.within is None:
            x = FLOAT_VALUES[values](x)
        x = x.masked_fill(x == 0, 3) if self.nonzero else x
        return eval(f"x{view}", {"x": x}) if view else x

    def weight(self, generator: torch.Generator | None = None) -> torch.Tensor:
        """Values for a parameter or a buffer, scaled so that a layer keeps its input's size."""
        shape, view = laid_out(self.shape, self.layout)
        if self.within is not None:
            x = torch.empty(shape).uniform_(*self.within, generator=generator)
        else:
            x = torch.randn(shape, generator=generator) / math.prod(self.shape[1:]) ** 0.5
        return eval(f"x{view}", {"x": x})


def _maker(**fixed: Any) -> Callable[..., Operand]:
    return lambda *shape, **fields: Operand(shape, **{**fixed, **fields})


MAKERS = {
    "X": _maker(),
    "W": _maker(role="parameter"),
    "B": _maker(role="buffer"),
    "I": _maker(dtype=torch.int64),
    "M": _maker(dtype=torch.bool, within=(0, 2)),
}
