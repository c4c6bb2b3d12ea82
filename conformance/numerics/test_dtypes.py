"""Outputs have eager's dtypes, and 64-bit values keep all their bits."""

import itertools
import unittest

import torch
from torch import bfloat16, float16, float32, float64, int32, int64, nn

from refcompiler.testing.cases import Case, Cases, Net, Random

from ..common import FLOATS, INTEGERS, quick_if

cases = Cases("dtypes", one_frontend=True)
ALL = (torch.bool, *INTEGERS, *FLOATS)

for left, right in itertools.combinations(ALL, 2):
    cases.add(
        f"promote/{left}+{right}",
        lambda x, y: (x + y, y * x, x < y),
        Random(3, 8, dtype=left),
        Random(8, dtype=right),
        output_dtypes=[torch.promote_types(left, right)] * 2 + [torch.bool],
        tier=quick_if((left, right) == (int64, float16)),
    )

for source, target in itertools.permutations(ALL, 2):
    values = Random(3, 8, dtype=source, within=(-9, 9) if source in FLOATS else None)
    cases.add(
        f"cast/{source}-to-{target}", lambda x, to=target: x.to(to), values, output_dtypes=[target]
    )

for dtype in ALL:
    as_float = dtype if dtype in FLOATS else float32
    as_number = int64 if dtype == torch.bool else dtype
    cases.add(
        f"python-scalars/{dtype}",
        lambda x: (x + 2, x * 0.5, x / 4, x > 0.5),
        Random(3, 8, dtype=dtype),
        output_dtypes=[as_number, as_float, as_float, torch.bool],
    )
    # In type promotion, a 0-dim tensor does not widen a tensor of the same category (int or float).
    cases.add(
        f"zero-dim-operands/{dtype}",
        lambda x, whole, real: (x + whole, x * real),
        Random(3, 8, dtype=dtype),
        Random(dtype=int64),
        Random(dtype=float32),
        output_dtypes=[as_number, as_float],
        tier=quick_if(dtype == float16),
    )
    cases.add(
        f"reductions/{dtype}",
        lambda x: (x.sum(0), x.sum(1, dtype=float32), x.cumsum(1)),
        Random(3, 8, dtype=dtype),
        output_dtypes=[
            dtype if dtype in FLOATS else int64,
            float32,
            dtype if dtype in FLOATS else int64,
        ],
    )

cases.add(
    "int-to-float-functions",
    lambda x: (x.sin(), x.sigmoid()),
    Random(8, dtype=int32),
    output_dtypes=[float32] * 2,
)
cases.add(
    "scalar-beyond-float16", lambda x: x * 1e6, Random(16, dtype=float16, within=(1e-3, 1e-2))
)
cases.add("scalar-below-float16", lambda x: x * 1e-8, Random(16, dtype=float16, within=(1e4, 6e4)))
cases.add(
    "float16-mean-of-large-values", torch.mean, Random(4096, dtype=float16, within=(1e4, 6e4))
)
cases.add("float16-overflows", lambda x: x * x, Random(16, dtype=float16, within=(300, 400)))
cases.add(
    "in-place-keeps-dtype",
    lambda x, y: (x + 1).add_(y),
    Random(8, dtype=float16),
    Random(8),
    output_dtypes=[float16],
)
cases.add(
    "softmax-dtype",
    lambda x: x.softmax(-1, dtype=float32),
    Random(3, 8, dtype=float16),
    output_dtypes=[float32],
)
cases.add(
    "widened-before-it-is-computed",
    lambda x: (x.sum(1, dtype=float32), (x / 2000).softmax(1, dtype=float32).log()),
    Random(3, 32, dtype=float16, within=(1e3, 6e4)),
)
cases.add(
    "float16-norms-of-large-values",
    lambda x: (x.norm(dim=1), x.std(1), nn.functional.layer_norm(x, [32])),
    Random(3, 32, dtype=float16, within=(-900, 900)),
)
cases.add(
    "bfloat16-beyond-float16", lambda x: x * 3 + x, Random(16, dtype=bfloat16, within=(1e9, 1e10))
)
cases.add("int32-wraps-around", lambda x: x * x + x, Random(16, dtype=int32, within=(2**20, 2**30)))
cases.add(
    "fractions-beside-integers",
    lambda x: (x >= 1.5, x < 0.5, x.clamp(-2.5, 3.5)),
    torch.arange(-4, 5, dtype=int32),
)
cases.add("integers-as-truth-values", lambda x: x.logical_and(x * 2), torch.arange(-4, 5))
cases.add("cat-promotes", lambda *x: torch.cat(x), Random(4, dtype=int32), Random(4))
# A cast has one right answer, so its bits are compared. The last two values overflow float16.
cases.add(
    "casts-round-to-even",
    lambda x: (x.half(), x.bfloat16()),
    torch.cat([1 + torch.arange(64) / 4096, torch.tensor([65519, 65520, -1e6])]),
    observe=lambda results, x: [y.view(torch.int16) for y in results],
)

ON_SHORT_INTEGERS = {
    "wraps-around": lambda x: (x * x * x).float() / 2,
    "arithmetic": lambda x: ((x + 100) // 3, -x % 7, (x - 200).abs() > 50, x**3),
    "bits": lambda x: (~x, x & x.flip(0), x ^ 85, x << 3, x >> 2, x & 15),
    "reductions": lambda x: (x.sum(1), x.sum(0, dtype=x.dtype), x.amax(1), x.argmin(0), x.any()),
    "casts": lambda x: (x.to(torch.int8), x.to(torch.uint8), x.half(), x.bool(), x.long() * 999),
    "from-wider": lambda x: ((x.long() * 999).to(x.dtype), (x / 2).to(x.dtype)),
    "promotes": lambda x: (x + x.to(torch.int8), x * x.to(torch.uint8), x.maximum(x.new_ones(()))),
    "moves": lambda x: (torch.cat([x, x.flip(1)]).T.reshape(-1), x.sort().values, x.tril()),
}
for name, function in ON_SHORT_INTEGERS.items():
    for dtype in (torch.uint8, torch.int8, torch.int16):
        limits = torch.iinfo(dtype)
        values = Random(4, 16, dtype=dtype, within=(limits.min, limits.max + 1))
        cases.add(f"{name}/{dtype}", function, values, segments=1)


class Region(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.first, self.second = dtype, nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, x):
        with torch.autocast(x.device.type, self.dtype):
            low = self.first(x).relu()
            with torch.autocast(x.device.type, enabled=False):
                full = self.second(low.float())
        return low, full, low + x


for dtype in (float16, bfloat16):
    cases.add(
        f"autocast-region/{dtype}",
        Net(lambda dtype=dtype: Region(dtype)),
        Random(4, 16),
        output_dtypes=[dtype, float32, float32],
        segments=1,
    )

wide = Cases("64-bit", one_frontend=True)

# The large values here change if they pass through int32, and the largest through float64 too.
LARGE = torch.tensor([2**62 + 1, -(2**61) - 3, 2**53 + 1, 2**31 + 7, -5, 0])
ON_INT64 = {
    "add": lambda x: x + 1,
    "large-scalar": lambda x: x - (2**53 + 1),
    "multiply": lambda x: x * 3,
    "abs": torch.abs,
    "floor-divide": lambda x: x // 3,
    "truncating-divide": lambda x: torch.div(x, -7, rounding_mode="trunc"),
    "compare": lambda x: (x > 2**53, x == x - 1),
    "maximum": lambda x: torch.maximum(x, x.flip(0) - 1),
    "clamp": lambda x: x.clamp(max=2**53 + 3),
    "where": lambda x: torch.where(x > 0, x, -(2**60) - 1),
    "sum": torch.sum,
    "cumsum": lambda x: x.cumsum(0),
    "amax": lambda x: x.amax(),
    "argmax": lambda x: (torch.cat([x - 1, x]).argmax(), torch.cat([x + 1, x]).argmin()),
    "cat": lambda x: torch.cat([x, x.int()]),
    "narrow": lambda x: x.int(),
    "through-float": lambda x: (x.float(), (x >> 20).float().long()),
    "made-in-the-graph": lambda x: (
        x ^ torch.full_like(x, 2**53 + 1),
        x ^ torch.arange(2**40, 2**40 + 6, device=x.device),
    ),
    "remainder": lambda x: (x % 1_000_003, x % -7, x.fmod(2**53 - 1)),
    "power": lambda x: (x**3, x**21, 3 ** x.abs(), x ** (x % 40)),
    "bits": lambda x: (x & x.flip(0), x | 2**60, x ^ -2, ~x, x & (2**55 - 1)),
    "shifts": lambda x: (x << 9, x >> 33, x >> (x % 64), x << (x % 64)),
    "product": lambda x: (x[:5].prod(), x.cumprod(0)),
    "ranks": lambda x: ((y := torch.cat([x, x - 1])).sort(), y.topk(3), y.argmax(), y.min(0)),
    "scatter": lambda x: x.index_add(0, x.abs() % 3, x),
    "pad": lambda x: torch.nn.functional.pad(x, (1, 1)).roll(2),
}
for name, function in ON_INT64.items():
    wide.add(f"int64/{name}", function, LARGE, segments=1, tier=quick_if(name in ("add", "sum")))


def integer_matmul(case_id, device):
    if device.type == "cuda":
        raise unittest.SkipTest("eager has no integer matmul on CUDA")
    return Case(case_id, torch.matmul, [Random(8, 8, dtype=int64, within=(2**27, 2**29))] * 2)


wide.defer("int64/matmul", integer_matmul, "standard")

ON_FLOAT64 = {
    "pointwise": lambda x: torch.tanh(x) * 3 - x,
    "product": lambda x: x @ x.T,
    "softmax": lambda x: x.softmax(-1),
    "from-float32": lambda x: x.float().double() + x,
    "to-float32": lambda x: (x * 0.1).float().relu(),
    "linear": Net(lambda: nn.Linear(8, 4), float64),
}
for name, function in ON_FLOAT64.items():
    doubles, tier = Random(5, 8, dtype=float64), quick_if(name == "pointwise")
    wide.add(f"float64/{name}", function, doubles, may_fall_back=True, tier=tier)
    truncated = {"truncate_double": True}
    wide.add(f"truncated/{name}", function, doubles, options=truncated, segments=1, tier=tier)
wide.add(
    "float64/tiny-difference",
    lambda x: (x + 1e-12) - x,
    Random(8, dtype=float64),
    may_fall_back=True,
)
wide.add("float64/scalars", lambda x: x * 0.1 + 0.3, Random(8, dtype=float64), may_fall_back=True)
wide.add(
    "float64/zero-dim-operand", torch.mul, Random(8), Random(dtype=float64), output_dtypes=[float32]
)
wide.add("truncated/keeps-int64", lambda x: x + 1, LARGE, options={"truncate_double": True})

# Each cast in a chain rounds, so a compiler may not skip straight to the last dtype.
ROUNDED = torch.tensor([2049, -4099, 70000, 259, 3])
cases.add(
    "casts-in-a-row",
    lambda n, x, y: (n.half().float(), n.bfloat16().int(), x.bfloat16().int(), y.half().isinf()),
    *(ROUNDED.int(), ROUNDED.clamp(max=999).half(), ROUNDED.bfloat16()),
)
