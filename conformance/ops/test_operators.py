"""Single ops agree with eager, in each dtype."""

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Random

from ..common import FLOATS, INF, INTEGERS, NAN, quick_if

cases = Cases("operators", one_frontend=True)
QUICK = {"add", "gelu", "clamp", "ge", "mean", "softmax", "matmul", "slice", "cat", "embedding"}


def tier_of(name, dtype):
    """The areas `operands` and `sweeps` have most of these ops in these two dtypes."""
    if name not in QUICK and dtype in (torch.float16, torch.int64):
        return "full"
    return quick_if(name in QUICK and dtype == torch.float32)


def family(table, dtypes, *shapes, within=None):
    for name, function in table.items():
        for dtype in dtypes:
            inputs = [Random(*shape, dtype=dtype, within=within) for shape in shapes]
            cases.add(f"{name}/{dtype}", function, *inputs, segments=1, tier=tier_of(name, dtype))


def named(*functions):
    return {function.__name__: function for function in functions}


family(
    named(torch.exp, torch.sin, torch.cos, torch.tanh, torch.erf, torch.sigmoid, torch.floor)
    | named(torch.ceil, torch.round, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.relu6)
    | {
        "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
        "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
        "scale": lambda x: x * 0.1,
        "rsub": lambda x: 1.5 - x,
        "cube": lambda x: x**3,
    },
    FLOATS,
    (4, 33),
)
family(
    named(torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal) | {"power": lambda x: x**1.7},
    FLOATS,
    (4, 33),
    within=(0.1, 9),
)
family(
    named(torch.abs, torch.neg, torch.relu, torch.square) | {"clamp": lambda x: x.clamp(-1, 2)},
    FLOATS + INTEGERS,
    (4, 33),
)
family(
    named(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum)
    | {
        "add-alpha": lambda x, y: torch.add(x, y, alpha=3),
        "where": lambda x, y: torch.where(x > 0, x, y),
        "masked_fill": lambda x, y: x.masked_fill(y < 0, 5),
    },
    FLOATS + INTEGERS,
    (3, 1, 8),
    (5, 8),
)
family(named(torch.div), FLOATS + INTEGERS, (3, 1, 8), (5, 8), within=(1, 9))
family(
    {
        "div-floor": lambda x, y: torch.div(x, 2 * y + 1, rounding_mode="floor"),
        "div-trunc": lambda x, y: torch.div(x, 2 * y + 1, rounding_mode="trunc"),
    },
    INTEGERS,
    (6, 8),
    (6, 8),
)
family(
    named(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge),
    (torch.float32, torch.int64, torch.bool),
    (6, 8),
    (8,),
)
family(
    named(torch.logical_and, torch.logical_or, torch.logical_xor, torch.add, torch.mul)
    | {"constant-operands": lambda x, y: (x & False, y | True, x.masked_fill(y, False) ^ True)}
    | {"and-not": lambda x, y: x & ~y, "any": lambda x, y: (x & y).any(dim=0)},
    [torch.bool],
    (6, 8),
    (8,),
)

family(
    {
        "sum": lambda x: x.sum(dim=1),
        "sum-all": lambda x: x.sum(),
        "sum-keepdim": lambda x: x.sum(dim=(0, -1), keepdim=True),
        "amax": lambda x: x.amax(dim=-1),
        "min-all": lambda x: x.min(),
        "cumsum": lambda x: x.cumsum(dim=1),
    },
    (*FLOATS, torch.int32),
    (3, 40, 7),
)
family(
    {
        "mean": lambda x: x.mean(dim=(1, 2)),
        "softmax": lambda x: x.softmax(dim=1),
        "log_softmax": lambda x: x.log_softmax(dim=-1),
        "normalize": lambda x: x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt(),
    },
    FLOATS,
    (3, 40, 7),
)

family({"softmax-of-a-vector": lambda x: x.softmax(0)}, FLOATS, (7,))
family(named(torch.matmul), FLOATS, (2, 1, 9, 48), (3, 48, 5))
family(named(torch.bmm), FLOATS, (3, 9, 48), (3, 48, 5))
family({"matrix-vector": torch.matmul}, FLOATS, (9, 48), (48,))
family({"vector-matrix": torch.matmul}, FLOATS, (48,), (2, 48, 9))
family({"long-product": torch.mm}, FLOATS, (16, 2048), (2048, 16))
family(
    named(torch.addmm) | {"addmm-scaled": lambda *x: torch.addmm(*x, beta=0.5, alpha=2)},
    FLOATS,
    (5,),
    (9, 48),
    (48, 5),
)
family({"einsum": lambda x, y: torch.einsum("bij,bkj->bik", x, y)}, FLOATS, (2, 5, 16), (2, 7, 16))

# The view ops negate too: a plain view of an input would leave the backend nothing to compute.
family(
    {
        "reshape": lambda x: (-x).reshape(6, -1),
        "permute": lambda x: (-x).permute(2, 0, 1),
        "transpose-reshape": lambda x: (-x).transpose(0, -1).reshape(-1, 4),
        "squeeze": lambda x: (-x)[:, None].flatten(2).squeeze(1),
        "expand": lambda x: (-x)[:, :1].expand(2, -1, 5, -1) + 1,
        "repeat": lambda x: x.repeat(2, 1, 2, 3),
        "slice": lambda x: (-x)[1:, -3:9, ::2],
        "select": lambda x: (-x)[-1, :, 2],
        "split": lambda x: [-part for part in x.split([1, 3, 2], dim=-1)],
        "chunk": lambda x: [-part for part in x.chunk(3, dim=1)],
        "cat": lambda x: torch.cat([x, -x[:, :2]], dim=-2),
        "stack": lambda x: torch.stack([x, -x], dim=1),
        "flip": lambda x: x.flip(0, -1),
        "pad": lambda x: F.pad(x, (1, 2, -1, 0), value=3),
        "slice_scatter": lambda x: x.slice_scatter(-x[..., :2], -1, -5, 5, 2),
        "tril": lambda x: x.tril(1),
    },
    (torch.float32, torch.float16, torch.int64),
    (3, 4, 6),
)

LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x[0]),
    "index_select": lambda x, i: x.index_select(1, i[0]),
    "gather": lambda x, i: x.gather(2, i[None]),
    "index": lambda x, i: x[:, i - 2],
    "index-adjacent": lambda x, i: x[:, i, i[0] - 4],
    "index-apart": lambda x, i: x[i - 1, :, i[:, :1]],
}
for name, function in LOOKUPS.items():
    for dtype in (torch.float32, torch.float16, torch.int64):
        inputs = Random(4, 5, 6, dtype=dtype), Random(2, 3, dtype=torch.int64, within=(0, 4))
        cases.add(f"{name}/{dtype}", function, *inputs, segments=1, tier=tier_of(name, dtype))

SPECIAL = torch.tensor([[NAN, 1, -INF, INF], [-1, NAN, 0, 2], [3, -2, INF, 0.5], [1, 2, -3, -INF]])
WITH_SPECIAL_VALUES = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "minimum": lambda x: torch.minimum(x, x.flip(0)),
    "amax": lambda x: x.amax(dim=1),
    "max_pool": lambda x: F.max_pool2d(x[None], 2),
    "max_pool-after-relu": lambda x: F.max_pool2d(x[None].relu(), 2),
    "compare": lambda x: (x >= x.T, x <= 1, x != x),
    "isnan": lambda x: (x.isnan(), x.isinf()),
    "softmax": lambda x: x.softmax(dim=1),
    "times-zero": lambda x: x * 0,
}
for name, function in WITH_SPECIAL_VALUES.items():
    for dtype in (torch.float32, torch.float16):
        tier = quick_if(name == "max_pool" and dtype == torch.float16)
        cases.add(f"nan-and-inf/{name}/{dtype}", function, SPECIAL.to(dtype), tier=tier)
