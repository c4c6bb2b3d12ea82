"""Silent faults of `torch.onnx.export` with ONNX Runtime. Arguments select faults by name."""

import os
import sys
from copy import deepcopy
from math import inf, nan

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import tensor
from torch.utils._pytree import tree_leaves

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def run(function, args):
    program = torch.onnx.export(Program(function).eval(), deepcopy(args), verbose=False)
    (result,) = program(*args)
    return result


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


PT2E, INT8 = torch.ops.quantized_decomposed, (1.0, 0, -128, 127, torch.int8)


def int8_product(x, w):
    x = PT2E.dequantize_per_tensor(PT2E.quantize_per_tensor(x, *INT8), *INT8)
    return x @ PT2E.dequantize_per_tensor(w, *INT8)


FAULTS = {
    "transposed_matvec": (lambda m, v: m.T @ v, grid(2, 2), tensor([1.0, 10.0])),
    "argmax_keepdim": (lambda x: x.argmax(keepdim=True), grid(2, 3)),
    "diagonal_nan": (lambda x: x.diagonal() * 2, tensor([[1.0, nan], [nan, 2.0]])),
    "uint8_all": (lambda x: x.all(), tensor([1, 2], dtype=torch.uint8)),
    "floor_by_infinity": (lambda x, y: x // y, tensor([-1.0]), tensor([inf])),
    "divisor_override": (lambda x: F.avg_pool2d(x, 2, divisor_override=1), torch.ones(1, 1, 2, 2)),
    "scatter_mean": (
        lambda x, i, y: x.scatter_reduce(0, i, y, "mean"),
        tensor([1.0]),
        tensor([0, 0]),
        tensor([2.0, 6.0]),
    ),
    "any_of_empty": (torch.any, torch.zeros(0, dtype=torch.bool)),
    "mean_of_empty": (torch.mean, torch.zeros(0)),
    "small_addend": (lambda x: (x + 1e-12).log(), tensor([0.0])),
    "float64_scalar": (lambda x: x - 16777217.0, tensor([16777217.0], dtype=torch.float64)),
    "int64_sum": (torch.sum, tensor([2**53, 1])),
    "trunc_divide": (
        lambda x, y: x.div(y, rounding_mode="trunc"),
        tensor([2**24 + 1]),
        tensor([1]),
    ),
    "half_abs": (torch.abs, tensor([-1.0]).half()),
    "norm_keepdim": (lambda x: torch.linalg.norm(x, keepdim=True), tensor([[3.0, 4.0]])),
    "integer_angle": (torch.angle, tensor([-1, 1])),
    "uint8_left_shift": (lambda x: x << 1, tensor([100], dtype=torch.uint8)),
    "masked_attention": (
        F.scaled_dot_product_attention,
        *[torch.ones(1, 1, 1, 2)] * 3,
        tensor([[False]]),
    ),
    "training_batch_norm": (
        lambda x, m, v: F.batch_norm(x, m, v, training=True),
        tensor([[1.0], [3.0]]),
        torch.zeros(1),
        torch.ones(1),
    ),
    "as_strided_layout": (lambda x: (x.T + 1).as_strided((3,), (1,)), grid(2, 3)),
    "clamp_twice": (lambda x: x.clamp(0, 1).clamp(2, 3), tensor([5.0])),
    "amax_nan": (lambda x: x.amax(0), tensor([1.0, nan, 2.0])),
    "atan2_sign": (torch.atan2, tensor([0.0]), tensor([-1.0])),
    "antialias_corners": (
        lambda x: F.interpolate(x, (1, 2), mode="bilinear", antialias=True, align_corners=True),
        grid(1, 1, 1, 6),
    ),
    "quantize_limits": (
        lambda x: PT2E.quantize_per_tensor(x, 1.0, 0, -8, 7, torch.int8),
        tensor([20.0]),
    ),
    "quantize_float8": (
        lambda x: PT2E.quantize_per_tensor(x, 1.0, 0, -448, 448, torch.float8_e4m3fn).float(),
        tensor([1.25]),
    ),
    "int8_product": (
        int8_product,
        torch.full((1, 2), 127.0),
        torch.full((2, 1), 127, dtype=torch.int8),
    ),
}


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return (value.tolist(), str(value.dtype)) if isinstance(value, torch.Tensor) else value


def differs(want, got):
    """Allows 1% for rounding, and takes NaN as equal to NaN."""
    try:
        rtol = 0.01 if all(x.is_floating_point() for x in tree_leaves(want)) else 0
        torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)
    except AssertionError:
        return True
    return False


def main():
    for name in sys.argv[1:] or FAULTS:
        function, *args = FAULTS[name]
        try:
            want = function(*deepcopy(args))
            got = run(function, tuple(args))
        except Exception as error:
            print(f"{name}: ERROR, not confirmed: {error!r:.300}")
            continue
        print(f"{name}: {'DIFFERS' if differs(want, got) else 'same'}")
        print(f"  eager:   {plain(want)}\n  backend: {plain(got)}", flush=True)


if __name__ == "__main__":
    main()
