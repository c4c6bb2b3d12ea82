"""One attention layer's step, with its cache as arguments or as buffers."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Random
from refcompiler.testing.zoo.llama import repeat_heads

CAPACITY = 16
CACHE = (2, 2, CAPACITY, 16)  # batch, key heads, positions, head size
DTYPES = (torch.float32, torch.float16)


def heads(length, dtype):
    """A step's queries, keys and values. Each key head serves three query heads."""
    return [Random(2, count, length, 16, dtype=dtype) for count in (6, 2, 2)]


def span(start, new):
    return start + torch.arange(new.shape[2], device=new.device)


def attend(q, keys, values, mask=None):
    return F.scaled_dot_product_attention(q, repeat_heads(keys, 3), repeat_heads(values, 3), mask)


def written(keys, values, k, v, start):
    """Write to the cache, and return the mask of what each new token may see."""
    positions = span(start, k)
    keys.index_copy_(2, positions, k)
    values.index_copy_(2, positions, v)
    return torch.arange(CAPACITY, device=k.device) <= positions[:, None]


def step(keys, values, q, k, v, start):
    return attend(q, keys, values, written(keys, values, k, v, start))


def growing(keys, values, q, k, v):
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
    return attend(q, keys, values), keys, values


class Buffered(nn.Module):
    """Calls `function` with a cache of its own. That starts random, so that a stray read shows."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.keys, self.values = nn.Buffer(torch.randn(CACHE)), nn.Buffer(torch.randn(CACHE))

    def forward(self, *args):
        return self.function(self.keys, self.values, *args)
