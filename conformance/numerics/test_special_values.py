"""NaN, infinity, ties, and magnitudes at which a textbook formula loses its digits."""

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Random

from ..common import INF, NAN

cases = Cases("special-values", one_frontend=True, requirement="2.2")

EDGES = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 2.5, -3])
ROWS = torch.tensor(
    [
        [1, NAN, INF, 3, NAN, -INF],
        [INF, 2, INF, -INF, 0, NAN],
        [-INF] * 6,
        [2, 5, 5, -1, -1, 0],
        [NAN] * 6,
        [INF, 1, -2, 0, INF, 4],
    ]
)


def each(names):
    """A function that applies each of the named torch functions to its operands."""
    functions = [getattr(torch, name, None) or getattr(F, name) for name in names.split()]
    return lambda *operands: [function(*operands) for function in functions]


def family(table, *operands, observe=None):
    for name, function in table.items():
        for dtype, tier in ((torch.float32, "standard"), (torch.float16, "full")):
            given = (x.to(dtype) for x in operands)
            cases.add(f"{name}/{dtype}", function, *given, observe=observe, tier=tier)


family(
    {
        "trigonometry": each("sin cos tan asin acos atan sinc"),
        "hyperbolic": each("sinh cosh tanh asinh acosh atanh"),
        "exponentials": each("exp exp2 expm1 sigmoid erf"),
        "logarithms": each("log log2 log10 log1p logit"),
        "roots": each("sqrt rsqrt reciprocal"),
        "rounding": each("floor ceil round trunc frac sign"),
        "activations": each("elu selu softplus hardtanh leaky_relu logsigmoid hardsigmoid"),
        "classes": each("isfinite isposinf isneginf logical_not"),
        "nan_to_num": lambda x: x.nan_to_num(7, 8, -9),
        "scalar-powers": lambda x: [x**n for n in (0, 1, 2, 3, 5, -1, -2, 1.5)] + [2**x, 1**x],
    },
    EDGES,
)
family(
    {
        **{name: each(name) for name in ("atan2", "pow", "fmod", "remainder", "floor_divide")},
        **{name: each(name) for name in ("hypot", "xlogy", "logaddexp", "isclose", "div")},
        "fmax-fmin": each("fmax fmin"),
        "trunc-divide": lambda x, y: x.div(y, rounding_mode="trunc"),
        "clamp-by-tensors": lambda x, y: (x.clamp(min=y), x.clamp(max=y)),
    },
    EDGES[:, None],
    EDGES,
)
family(
    {
        "argmax": lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), x.argmax()),
        "max-with-indices": lambda x: (x.max(1), x.min(1)),
        "sort": lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)),
        "topk": lambda x: (x.topk(3).values, x.topk(4, largest=False).values),
        "median": lambda x: (x.median(1).values, x.kthvalue(5).values),
        "sums": lambda x: (x.sum(1), x.nansum(1), x.cumsum(1), x.prod(1), x.logsumexp(1)),
        "variance": lambda x: (x.var(1), x[:, :1].std(1)),
        "pool-ceil": lambda x: [
            pool(x[None], 4, ceil_mode=True) for pool in (F.max_pool2d, F.avg_pool2d)
        ],
        "adaptive-pool": lambda x: F.adaptive_avg_pool2d(x[None], (6, 4)),
        "masks-hide-them": lambda x: (x.tril(), x.masked_fill(~x.isfinite(), 0), x.diag()),
        "scatter-keeps-them-apart": lambda x: [
            x.flip(0).scatter_reduce(1, (x > 1).long(), x, how) for how in ("sum", "amax")
        ],
        "nearest": lambda x: F.interpolate(x[None, None], scale_factor=(2, 2)),
    },
    ROWS,
)
# PyTorch does not say which of equal elements these index, so check what the indices select.
family(
    {"cummax": lambda x: (x.cummax(1), x.cummin(1))},
    ROWS,
    observe=lambda results, x: [(values, x.gather(1, places)) for values, places in results],
)
family(
    {"pool-with-indices": lambda x: F.max_pool2d(x[None], 2, 1, 1, return_indices=True)},
    ROWS,
    observe=lambda result, x: (result[0], x.flatten()[result[1]]),
)

cases.add("comparisons", each("eq ne lt le gt ge"), EDGES[:, None], EDGES)
cases.add("with-itself", lambda x: (x - x, x / x, x == x), EDGES)
cases.add(
    "where-hides-them",
    lambda x: (torch.where(x.isfinite(), x, x.sign()), torch.where(x > 0, x.log(), x)),
    EDGES[1:],
)
cases.add("as-truth-values", lambda x: (x.bool(), x.logical_and(x.flip(0))), EDGES)
# The input has one NaN, which must reach only the results that depend on it.
ONE_NAN = torch.arange(64.0).sub(20).index_fill(0, torch.tensor(11), NAN).view(8, 8) / 8
SPREADS = {
    "reductions": lambda x: (x.max(), x.min(), x.amin(1), x.mean(0)),
    "products": lambda x: (x @ x[5:].T, F.linear(x, x[4:])),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, 4:6, :2]),
}
for name, function in SPREADS.items():
    cases.add(f"one-nan/{name}", function, ONE_NAN)
cases.add(
    "one-nan/strided-convolution",
    lambda x: F.conv2d(x[None, None], torch.ones(2, 1, 5, 5, device=x.device), None, 2, 1),
    ONE_NAN.flip(1).roll(1, 1),
)
family({"hardswish": F.hardswish}, torch.cat([EDGES, torch.tensor([3, -2.99, 1e-4, 6e4, -6e4])]))
cases.add("fill-with-infinity", lambda x: x.masked_fill(x > 0, -INF), Random(16))

for name in ("expm1", "log1p", "sinh", "tanh", "asinh", "atanh", "erf", "elu"):
    for size in (1e-10, 1e-4):
        cases.add(f"tiny/{name}/{size}", each(name), Random(64, within=(-size, size)))
for name in ("sin", "cos", "atan", "asinh", "sigmoid", "softplus", "logsigmoid"):
    cases.add(f"huge/{name}", each(name), Random(64, within=(-1e6, 1e6)))
for size in (1e4, 1e10, 1e38):
    for divisor in (3.0, 1e-30):
        cases.add(
            f"huge/remainder/{size}-by-{divisor}",
            each("remainder fmod"),
            Random(256, within=(-size, size)),
            Random(256, within=(-divisor, divisor)),
        )
cases.add("tiny/exp", lambda x: x.exp().log(), Random(64, within=(-80, -20)))
cases.add("tiny/std", lambda x: x.std(1), Random(4, 16, within=(-1e-6, 1e-6)))
cases.add("huge/abs", each("abs neg relu"), Random(64, within=(-1e38, 1e38)))
cases.add("huge/hypot", torch.hypot, *[Random(64, within=(1e30, 1e38))] * 2)
cases.add("huge/variance-about-a-large-mean", torch.var, Random(256, within=(1e4, 1e4 + 1)))
cases.add("huge/logsumexp", lambda x: x.logsumexp(1), Random(4, 16, within=(-1e4, 1e4)))
cases.add(
    "huge/softmax", lambda x: (x.softmax(1), x.log_softmax(1)), Random(4, 16, within=(-1e3, 1e3))
)
# A sigmoid that is computed from `tanh` is 0 here. The log gives each element an equal weight.
for dtype in (torch.float32, torch.bfloat16):
    tail = Random(64, dtype=dtype, within=(-60, -18))
    cases.add(f"huge/log-of-sigmoid/{dtype}", lambda x: x.sigmoid().log(), tail)
cases.add("huge/tanh", each("tanh gelu silu mish"), Random(64, within=(-200, 200)))
cases.add(
    "huge/attention", F.scaled_dot_product_attention, *[Random(1, 2, 4, 8, within=(9, 10))] * 3
)
cases.add(
    "huge/layer_norm-about-a-large-mean",
    lambda x: F.layer_norm(x, [64]),
    Random(4, 64, within=(1e3, 1e3 + 1)),
)
cases.add(
    "huge/int32",
    lambda x: (x + 1, x * 3, x // 3, x % 1000, x == x - 1, x.abs(), x.amax()),
    Random(64, dtype=torch.int32, within=(-(2**29), 2**29)),
)
cases.add("huge/floor", each("floor ceil round trunc"), Random(64, within=(-1e12, 1e12)))
cases.add("signed-zero", lambda x: (1 / -x, 1 / x.abs(), 1 / (x * 2)), torch.tensor([0.0, -0.0, 1]))
KEEP_ZEROS = each("sin tan asin atan sinh tanh asinh atanh expm1 log1p erf sqrt ceil round trunc")
cases.add(
    "signed-zero/functions", lambda x: [1 / y for y in KEEP_ZEROS(x)], torch.tensor([0.0, -0.0])
)
cases.add(
    "signed-zero/underflow",
    lambda x: [
        1 / y for y in (torch.special.log_ndtr(x), F.logsigmoid(x), F.silu(-x), -x.neg().exp())
    ],
    Random(4, within=(800, 900)),
    may_fall_back=True,
)
cases.add(
    "no-degrees-of-freedom",
    lambda x: [
        f(x, 1, correction=k) for f in (torch.var, torch.std, torch.var_mean) for k in (3, 5)
    ],
    Random(2, 3),
)
cases.add("subnormal/multiply", lambda x: x * 1e30, Random(64, within=(-1e-39, 1e-39)))
cases.add("subnormal/float16", lambda x: x * 0.5, Random(64, dtype=torch.float16, within=(0, 1e-4)))
cases.add("subnormal/remainder", torch.fmod, *[Random(64, within=(-1e-39, 1e-39))] * 2)

# Rounding turns an error in the last bit into an error of 1.
TENTHS = torch.arange(-40, 41) / 10
cases.add("whole/floor-divide", lambda x, y: (x // y).int(), TENTHS, torch.tensor([[0.1], [-0.3]]))
cases.add("whole/log2", lambda x: x.log2().frac() == 0, torch.arange(-126, 128).exp2())
cases.add("whole/halves-round-to-even", lambda x: (x * 5).round().int(), torch.arange(-8, 9) / 2)
cases.add(
    "whole/negative-powers",
    torch.pow,
    torch.arange(-3, 4)[:, None],
    torch.tensor([-3, -2, -1, 0, 1, 2, 39]),
)
