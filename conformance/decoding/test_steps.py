"""Each way to write to a cache and to share its heads, over several calls."""

from functools import partial

import torch
import torch.nn.functional as F

from refcompiler.testing import zoo
from refcompiler.testing.cases import Cases, Dynamic, Net, Random
from refcompiler.testing.zoo.llama import repeat_heads

from .caches import CACHE, CAPACITY, DTYPES, Buffered, attend, growing, heads, span, step, written

cases = Cases("decoding", one_frontend=True)
STARTS = [torch.tensor(x) for x in (0, 2, 5, 13, 14)]  # the last writes to the last position
# The standard tier has each of these once, in the given home and dtype.
STANDARD = {
    *("index_copy/buffers/float16", "index_put/inputs/float32", "slice/buffers/float32"),
    *("ring/buffers/float32", "gaps/inputs/float16", "reads-old-value/buffers/float32"),
    *("expanded/buffers/float32", "tiled/inputs/float16", "mask-per-head/buffers/float16"),
    *("padded/buffers/float32", "prefill/inputs/float16", "cat/float32", "llama/float16"),
}


def add(name, model, first, *more, requirement="3.4", **fields):
    is_standard = name.replace("torch.", "").split("/", 1)[1] in STANDARD
    tier = "standard" if is_standard else "full"
    cases.add(name, model, *first, more=more, tier=tier, requirement=requirement, **fields)


def add_step(name, function, calls, **fields):
    """`calls` gives each call's arguments after the cache, for a dtype."""
    for dtype in DTYPES:
        buffered, caches = (
            Net(partial(Buffered, function), dtype),
            [Random(*CACHE, dtype=dtype)] * 2,
        )
        add(f"{name}/buffers/{dtype}", buffered, *calls(dtype), **fields)
        add(f"{name}/inputs/{dtype}", function, *([*caches, *x] for x in calls(dtype)), **fields)


def two_tokens(dtype, *others, starts=STARTS):
    return [[*heads(2, dtype), start, *others] for start in starts]


def at(positions):
    return lambda cache, new, start: cache.index_copy_(2, positions(start, new), new)


def put(cache, index, new):
    cache[:, :, index] = new


def put_in_each_row(cache, new, start):
    rows = torch.arange(2, device=new.device)[:, None]
    cache[rows, :, span(start // (rows + 1), new)] = new.transpose(1, 2)


WRITES = {
    "index_copy": at(span),
    "index_put": lambda cache, new, start: put(cache, span(start, new), new),
    "from-the-end": lambda cache, new, start: put(cache, span(start - CAPACITY, new), new),
    "scatter": lambda c, new, start: c.scatter_(2, span(start, new)[:, None].expand_as(new), new),
    "slice": lambda cache, new, start: put(cache, slice(-2, None), cache[:, :, -3:-1] + new),
    "sliding": lambda cache, new, start: cache.copy_(torch.cat([cache[:, :, 2:], new], 2)),
    "ring": at(lambda start, new: span(start + 2, new) % CAPACITY),
    "gaps": at(lambda start, new: start // 2 + 3 * span(0, new)),
    "descending": at(lambda start, new: start + 1 - span(0, new)),
    "each-row": put_in_each_row,
}


def writing(write):
    def function(keys, values, q, k, v, start):
        write(keys, k, start)
        write(values, v, start)
        return attend(q, keys, values)  # with no mask, so that a write to any position shows

    return function


def reads_old_value(keys, values, q, k, v, start):
    old, before = keys[:, :, span(start, k)], attend(q, keys, values)
    return old, before, step(keys, values, q, k, v, start)


for name, write in WRITES.items():
    add_step(f"write/{name}", writing(write), two_tokens)
add_step("write/reads-old-value", reads_old_value, two_tokens)
add_step(
    "write/given-positions",
    writing(at(lambda positions, new: positions)),
    partial(two_tokens, starts=[torch.tensor(x) for x in ([0, 1], [2, 3], [9, 4], [15, 0])]),
)
add_step(
    "write/slice-at-a-number",
    writing(lambda cache, new, start: put(cache, slice(start, start + 2), new)),
    partial(two_tokens, starts=(0, 2, 5, 14)),
    recompiles=True,
)

expanded = partial(repeat_heads, times=3)


def tiled(x):
    return x.unsqueeze(1).expand(2, 3, *x.shape[1:]).reshape(2, 6, *x.shape[2:])


# How the keys' heads are repeated, and the values'. Only the first three are grouped attention.
REPEATS = {
    "expanded": (expanded, expanded),
    "interleaved": (lambda x: x.repeat_interleave(3, 1),) * 2,
    "enable_gqa": (lambda x: x,) * 2,
    "tiled": (tiled, tiled),
    "repeated": (lambda x: x.repeat(1, 3, 1, 1),) * 2,
    "only-values-tiled": (expanded, tiled),
}


def repeating(for_keys, for_values):
    def function(keys, values, q, k, v, start):
        mask = written(keys, values, k, v, start)
        k, v = for_keys(keys), for_values(values)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] < 6)

    return function


def masked(keys, values, q, k, v, start, extra):
    """`extra` hides positions, or is added to their scores. A token always sees itself."""
    mask = written(keys, values, k, v, start)
    if extra.is_floating_point():
        return attend(q, keys, values, extra.masked_fill(~mask, -torch.inf))
    is_own = torch.arange(CAPACITY, device=q.device) == span(start, q)[:, None]
    return attend(q, keys, values, mask & extra | is_own)


for name, pair in REPEATS.items():
    add_step(f"heads/{name}", repeating(*pair), two_tokens)
PER_HEAD = Random(1, 6, 2, CAPACITY, dtype=torch.bool)
add_step("heads/mask-per-head", masked, lambda dtype: two_tokens(dtype, PER_HEAD))
add_step("heads/bias-per-head", masked, lambda x: two_tokens(x, Random(6, 1, CAPACITY, dtype=x)))
# The second row's prompt is padded on the left by three tokens.
UNPADDED = torch.arange(CAPACITY) >= torch.tensor([0, 3]).view(2, 1, 1, 1)


def one_token(dtype, starts, *others):
    return [[*heads(1, dtype), torch.tensor(start), *others] for start in starts]


def prompt_then_steps(dtype):
    """The range's largest size is a prompt of five tokens."""
    return [[*heads(Dynamic(1, 1, 5), dtype), STARTS[0]], *one_token(dtype, range(5, 9))]


def token(length, start):
    return [Random(2, length, dtype=torch.int64, within=(0, 50)), torch.tensor(start)]


add_step("text/padded", masked, lambda dtype: one_token(dtype, range(8), UNPADDED))
add_step("text/prefill", step, prompt_then_steps)
for dtype in DTYPES:
    past = [Random(2, 2, Dynamic(2, 5, 40), 16, dtype=dtype)] * 2
    add(f"text/cat/{dtype}", growing, [*past, *heads(1, dtype)], requirement="")
    llama = Net(partial(zoo.Llama, 50, CAPACITY, 64, 4, 2, depth=1, batch=2), dtype)
    steps = (token(1, start) for start in range(5, CAPACITY))
    add(f"text/llama/{dtype}", llama, token(Dynamic(1, 1, 5), 0), *steps)
