"""Inputs, models and helpers that the autocast cases share."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, nn

from refcompiler.testing.cases import Random

from ..common import quick_if

LOW = "low"  # in a list of output dtypes, stands for the case's half-precision dtype
X, IMAGE = Random(4, 16), Random(2, 4, 8, 8)
SMALL, LARGE = Random(4, 16, within=(1, 2)), Random(4, 16, within=(600, 700))
QUIET, LOUD = torch.ones(4, 16), torch.full((4, 16), 30.0)
WIDE = Random(4, 16, within=(300, 400))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv1(x)
        return y.tanh(), self.relu(y + 1)


class Named(nn.Module):
    """Returns conv1, conv10, a functional relu, and the block's tanh and relu."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv10, self.block = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), Block()

    def forward(self, x):
        first = self.conv1(x)
        second = self.conv10(first)
        return first, second, F.relu(second), *self.block(second)


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale


def normed():
    return nn.Sequential(Squares(), nn.Linear(16, 8))


def add_to(
    cases, name, model, *args, outputs, lows=(float16, bfloat16), quick=False, rules=None, **fields
):
    """Add a case for each dtype in `lows`. `rules` holds `autocast_*` options, unprefixed."""
    # Rules work alike in both half dtypes and whole models are slow, so most of the second dtype's
    # cases, and some models, run only in the full tier.
    usual = lows if name.startswith(("protected/", "region/")) else lows[:1]
    if name in ("models/mobilenet", "models/vit", "models/gpt2"):
        usual = ()
    for low in lows:
        options = {f"autocast_{rule}": value for rule, value in (rules or {}).items()}
        cases.add(
            f"{name}/{low}",
            model,
            *args,
            options={"enable_autocast": True, "autocast_low_precision_type": low, **options},
            output_dtypes=[low if dtype is LOW else dtype for dtype in outputs],
            tier=quick_if(quick and low == lows[0]) if low in usual else "full",
            **fields,
        )
