"""The source of the ops before and after the op of a mixture, for a backend to fuse with it."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Producer(NamedTuple):
    """Makes an operand from an argument. It rounds nothing, so the op's own error shows alone."""

    source: str
    undo: Callable[[torch.Tensor], torch.Tensor]  # from the wanted operand to the argument
    least_rank: int = 1


KEEP_VALUES = [
    Producer("{x}.clone()", lambda x: x, 0),
    Producer("{x}[1]", lambda x: torch.stack([x.flip(()), x]), 0),
    Producer("{x}[..., -1]", lambda x: torch.stack([torch.zeros_like(x), x], -1), 0),
    Producer("{x}.flip(-1)", lambda x: x.flip(-1)),
    Producer("{x}.roll(1, 0)", lambda x: x.roll(-1, 0)),
    Producer("{x}.reshape({shape})", lambda x: x.flatten(), 0),
    Producer("{x}[..., 2:]", lambda x: F.pad(x, (2, 0), value=1)),
    Producer("{x}[..., ::2]", lambda x: torch.stack([x, torch.ones_like(x)], -1).flatten(-2)),
    Producer("{x}.chunk(2)[-1]", lambda x: torch.cat([x.flip(-1), x])),
    Producer("F.pad({x}, (-1, -2))", lambda x: F.pad(x, (1, 2), value=1)),
    Producer("torch.cat([{x}[..., 1:], {x}[..., :1]], -1)", lambda x: x.roll(1, -1)),
    Producer("torch.cat([{x}[1:], {x}[:1]])", lambda x: x.roll(1, 0)),
    Producer("{x}.mT", lambda x: x.mT, 2),
    Producer("{x}.transpose(0, 1).clone()", lambda x: x.transpose(0, 1), 2),
    Producer("{x}.movedim(-1, 1)", lambda x: x.movedim(1, -1), 3),
    Producer("{x}.movedim(0, -1)", lambda x: x.movedim(-1, 0), 3),
]
# These give the op other values than the sample's, so they are not for an index or a mask.
_CHANGE_VALUES = [
    Producer("{x}.expand({shape})", lambda x: x[:1]),
    Producer("{x}.expand({shape})", lambda x: x[..., :1]),
    Producer("torch.ones_like({x})", lambda x: x, 0),
    Producer("F.pad({x}, (1, 0))", lambda x: x[..., 1:]),
    Producer("{x}.abs()", lambda x: x, 0),
    Producer("{x}.relu()", lambda x: x, 0),
    Producer("-{x}", lambda x: x, 0),
    Producer("{x} + {x}", lambda x: x, 0),
    Producer("{x}.masked_fill({x} < 0, 1)", lambda x: x, 0),
]


def producer(x: torch.Tensor, may_change: bool, random: Random) -> Producer | None:
    found = [
        each for each in KEEP_VALUES + _CHANGE_VALUES * may_change if each.least_rank <= x.dim()
    ]
    return random.choice(found) if x.numel() else None


# Each reads `y`, and is continuous in it: a right backend may round `y` otherwise than eager.
_ANY_DTYPE = [
    "y.sum({dim})",
    "y.sum()",
    "y.cumsum({dim})",
    "y.flip({dim})",
    "y.clone(memory_format=torch.contiguous_format).flatten()[1:]",
    "y.select({dim}, -1).clone()",
    "y.transpose(0, {dim}).clone(memory_format=torch.contiguous_format).flatten()",
    "torch.cat([y, y.flip(0)], {dim})",
    "F.pad(y, (1, 2), value=1)",
    "y * -2",
    "y * 1.5",
    "1 - y",
    "y * y",
    "y + y.narrow({dim}, 0, 1) * 3",
]
_FLOATS = [
    "y.mean({dim}, True)",
    "y - y.mean({dim}, True)",
    "y.clone(memory_format=torch.contiguous_format) @ y.new_ones({last}, 2).triu()",
]
# The gradients of these jump where `y` crosses a bound or a tie, so they are for inference only.
_WITH_KINKS = ["y.amax({dim})", "y.min({dim}, True)[0]", "y.relu()", "y.clamp(-1, 2)", "y.abs()"]


def consumers(y: Any, writes: bool, may_write: bool, training: bool, random: Random) -> list[str]:
    """The rest of a program, after `y = op(x0, ...)`. `y` is eager's result."""
    lines, returned = [], ["y"]
    if torch.is_tensor(y) and y.dim() and y.numel() and random.random() < 0.5:
        reader = random.choice(
            _ANY_DTYPE + _FLOATS * y.is_floating_point() + _WITH_KINKS * (not training)
        )
        reader = reader.format(dim=random.randrange(-y.dim(), y.dim()), last=y.shape[-1])
        returned = [reader, *["y"] * (random.random() < 0.3)]
    chance = random.random()
    if chance < 0.1 and may_write and not training:
        lines.append("x0.fill_(1)")  # shows if a backend put off reading the operand
    elif chance < 0.2 or writes:
        returned.append("x0.flip(())")  # a copy, to show what the operand holds afterwards
    return [*lines, f"return {', '.join(returned)}"]
