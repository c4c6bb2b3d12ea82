"""Single ops: rounding, saturation, zero points, float8's special values, matmuls and packing."""

import unittest
from functools import partial

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Net, Random

from ..common import INF, NAN, quick_if
from .recipes import FP8, INT8, PT2E, UINT8, Bound, fp8_mm, int4_mm, int4pack

cases = Cases("quantized-ops", one_frontend=True, requirement="8.2")
rounding = partial(cases.add, requirement="8.1")


def ending(function, *constants):
    """Fix the last arguments, since `torch.export` takes no dtype as an input."""
    return lambda *tensors: function(*tensors, *constants)


GRIDS = {
    "int8": (0, *INT8),
    "int8-narrow": (0, -127, 127, torch.int8),
    "uint8-odd-zero": (3, *UINT8),  # it is added after rounding, so it does not change a tie
    "int4": (-2, -8, 7, torch.int8),
}
# With a scale of 1/4 nothing is inexact, so these excuse no step.
EXACT = {
    "ties": torch.arange(-40, 40) / 8,
    "saturation": torch.tensor([-1e6, -64.5, -32.25, -32, -31.75, 31.75, 32, 63, 63.25, 70, 1e6]),
}
for grid, how in GRIDS.items():
    for op, (function, rest) in {
        "quantize": (PT2E.quantize_per_tensor, how),
        "fake": (torch.fake_quantize_per_tensor_affine, how[:3]),
    }.items():
        for name, x in EXACT.items():
            label, model = f"{op}/{name}/{grid}", ending(function, 0.25, *rest)
            tier = quick_if(label == "quantize/ties/int8") if op == "quantize" else "full"
            rounding(label, model, x, exact_casts=True, tier=tier)
        rounding(
            f"{op}/random/{grid}", ending(function, 0.021, *rest), Random(64, 256), tier="full"
        )


def codes(*shape, low=-128, high=127, dtype=torch.int8):
    return Random(*shape, dtype=dtype, within=(low, high + 1))


def scales(*shape):
    return Random(*shape, within=(0.01, 0.05))


for name, (low, high, dtype) in {"int8": INT8, "uint8": UINT8}.items():
    q = codes(8, 32, low=low, high=high, dtype=dtype)
    model = ending(PT2E.dequantize_per_tensor, 0.03, low + 200, low, high, dtype)
    cases.add(f"dequantize/zero-point/{name}", model, q)

# Every axis has the same size, so only the values show a wrong one.
for axis in range(3):
    for name, (op, x) in {
        "quantize": (PT2E.quantize_per_channel, Random(4, 4, 4)),
        "dequantize": (PT2E.dequantize_per_channel, codes(4, 4, 4)),
    }.items():
        held = torch.tensor([0.01, 0.02, 0.03, 0.05]), torch.tensor([-9, 0, 4, 30])
        net = Net(partial(Bound, ending(op, axis, *INT8), *held))
        cases.add(f"{name}/axis-{axis}", net, x, tier="standard" if axis == 1 else "full")


def between_negative_scales(q):
    """A negative scale reverses the order of the codes, so these ops cannot run on the codes."""
    how = -0.25, 0, *INT8
    results = [
        op(PT2E.dequantize_per_tensor(q, *how))
        for op in (lambda x: F.max_pool2d(x, 2), torch.relu, lambda x: x.amax(1))
    ]
    return [PT2E.quantize_per_tensor(y, *how) for y in results]


cases.add("negative-scale", between_negative_scales, codes(2, 3, 4, 4), may_fall_back=True)


def in_groups(x, scale, zero):
    how = scale, zero, -8, 7, torch.int8, 8
    q = PT2E.quantize_per_channel_group(x, *how)
    return q, PT2E.dequantize_per_channel_group(q, *how, torch.float32)


cases.add(
    "groups",
    in_groups,
    Random(4, 32, within=(-0.2, 0.2)),
    scales(4, 4),
    codes(4, 4, low=-3, high=3),
)

for dtype in (FP8, torch.float8_e5m2):
    name, tier = str(dtype).removeprefix("torch."), "standard" if dtype == FP8 else "full"
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    finite = every.float()[every.float().isfinite()].unique()
    top = finite.max().item()
    # A cast of a value beyond the range differs between releases of torch, so a clamp comes first.
    for label, x in {
        "ties": (finite[1:] + finite[:-1]) / 2,
        "saturation": torch.tensor([-1e9, -1.1 * top, -top, 0.97 * top, 1.01 * top, 1e9]),
        "nan": torch.tensor([NAN, INF, -INF, 1]),
    }.items():
        model = ending(lambda x, top, dtype: x.clamp(-top, top).to(dtype), top, dtype)
        rounding(f"{name}/{label}", model, x, exact_casts=True, tier=tier)
    model = ending(lambda x, dtype: (x * 37).to(dtype), dtype)
    rounding(f"{name}/random", model, Random(64, 256), tier=tier)
    rounding(f"{name}/every-value", lambda x: x.float(), every, exact_casts=True, tier=tier)


def round_trip(x):
    """The two casts do not cancel."""
    return x.to(FP8).float() + x


rounding("float8_e4m3fn/round-trip", round_trip, Random(8, 32), exact_casts=True)
rounding(
    "float8_e4m3fn/whole-numbers",  # PT2E's op rounds to an integer first
    lambda x: PT2E.quantize_per_tensor(x, 0.25, 0, -448, 448, FP8),
    EXACT["ties"],
    exact_casts=True,
    tier="full",
)


def int_mm(a, b):
    return torch._int_mm(a, b.t())


product = partial(cases.add, requirement="8.3")
product("int_mm/random", int_mm, codes(24, 40), codes(16, 40))
# The sums pass 2^24, where float32 starts to skip integers.
product("int_mm/long", int_mm, codes(24, 2048, low=100), codes(8, 2048, low=100))


def fp8(*shape, dtype=FP8):
    return Random(*shape, then=lambda x: (x * 20).to(dtype))


A, B, HALF_BIAS = fp8(32, 64), fp8(32, 64), Random(32, dtype=torch.float16)
cases.add("scaled_mm/tensors", ending(fp8_mm, None, torch.float32), A, B, scales(), scales())
cases.add("scaled_mm/bias", ending(fp8_mm, torch.float16), A, B, scales(), scales(), HALF_BIAS)
cases.add("scaled_mm/rows", fp8_mm, A, B, scales(32, 1), scales(1, 32))
cases.add("scaled_mm/e5m2", fp8_mm, fp8(32, 64, dtype=torch.float8_e5m2), B, scales(), scales())


def fp8_result(a, b, scale_a, scale_b, scale_result):
    if a.is_cuda:
        raise unittest.SkipTest("PyTorch divides by `scale_result` only on the CPU")
    return torch._scaled_mm(a, b.t(), scale_a, scale_b, None, scale_result, FP8).float()


cases.add("scaled_mm/result", fp8_result, A, B, scales(), scales(), torch.tensor(3.0))


def packed(module):
    q = torch.randint(16, (32, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return Bound(int4_mm, int4pack(q.to(module.held0.device)), module.held0)


def unpack_signed(x):
    """An arithmetic shift extends each nibble's sign."""
    return torch.stack([x << 4 >> 4, x >> 4], -1).flatten(1)


# The product with the identity is the weight itself.
net = Net(lambda: Bound(None, torch.rand(2, 32, 2)), torch.bfloat16, packed)
cases.add("int4/packed", net, torch.eye(64, dtype=torch.bfloat16))
cases.add("int4/signed-nibbles", unpack_signed, codes(8, 32))
