"""Silent faults of OpenVINO's `torch.compile` backend. Arguments select faults by name."""

import os
import sys
from copy import deepcopy
from math import nan

import torch
import torch.nn.functional as F
from torch import tensor
from torch.utils._pytree import tree_leaves

# "testing" sends even a single op to OpenVINO. The hint keeps float32 from running as bfloat16.
OPTIONS = {"testing": True, "config": {"EXECUTION_MODE_HINT": "ACCURACY"}}


def compiled(function):
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino.torch  # noqa: F401

    torch.compiler.reset()
    return torch.compile(function, backend="openvino", options=OPTIONS)


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def call(f, *args):
    return f(*args)


def first_of_two_calls(f, x):
    first = f(x)
    f(x + 10)
    return first


def input_afterwards(f, x):
    f(x)
    return x


def shares_memory(f, x):
    return tensor(f(x).data_ptr() == x.data_ptr())


# How to observe a fault that one call's result does not show.
OBSERVERS = {
    "output_overwritten": first_of_two_calls,
    "input_write_lost": input_afterwards,
    "clone_aliases": shares_memory,
}
FAULTS = {
    "output_overwritten": (lambda x: x * 2, tensor([1.0, 2.0])),
    "input_write_lost": (lambda x: x.add_(1) * 2, tensor([1.0, 2.0])),
    "clone_aliases": (lambda x: x.clone(), tensor([1.0, 2.0])),
    "int64_add": (lambda x: x + 1, tensor([2**32])),
    "float64_range": (lambda x: x * x, tensor([1e30], dtype=torch.float64)),
    "uint8_saturates": (lambda x: x + x, tensor([200], dtype=torch.uint8)),
    "cumsum_dtype": (lambda x: x.cumsum(0), tensor([1, 2], dtype=torch.int32)),
    "integer_clamp": (lambda x: x.clamp(-2.5, 3.5), tensor([-4, 4], dtype=torch.int32)),
    "relu_nan": (lambda x: x.relu(), tensor([nan])),
    "fractional_scale": (
        lambda x: F.interpolate(x, scale_factor=(1.0, 1.7), mode="bilinear"),
        tensor([[[[0.0, 10.0]]]]),
    ),
    "logsigmoid_overflow": (lambda x: F.logsigmoid(x), tensor([-200.0])),
    "addmm_beta_zero": (
        lambda c, a: torch.addmm(c, a, a, beta=0),
        tensor([[nan]]),
        tensor([[2.0]]),
    ),
    "masked_attention": (
        lambda q, m: F.scaled_dot_product_attention(q, q, q, m),
        torch.ones(1, 1, 1, 2),
        tensor([[False]]),
    ),
    "int32_sum": (lambda x: x.sum(), tensor([2**24, 1], dtype=torch.int32)),
    "bfloat16_cast": (lambda x: x.bfloat16(), tensor([1.0, 3.0])),
    "compare_nan": (lambda x, y: x > y, tensor([nan]), tensor([1.0])),
    "negative_index": (lambda x, i, j: x[:, i, j], grid(1, 2, 3), tensor([1]), tensor([-1])),
    "avg_pool_ceil": (
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)[0, 0, -1],
        torch.ones(1, 1, 4, 4),
    ),
    "var_correction": (lambda x: torch.var_mean(x, correction=0.5)[0], grid(4)),
    "max_tie": (lambda x: x.max(1).indices, grid(2, 40) % 3),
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
        observe = OBSERVERS.get(name, call)
        try:
            want = observe(function, *deepcopy(args))
            got = observe(compiled(function), *args)
        except Exception as error:
            print(f"{name}: ERROR, not confirmed: {error!r:.300}")
            continue
        print(f"{name}: {'DIFFERS' if differs(want, got) else 'same'}")
        print(f"  eager:   {plain(want)}\n  backend: {plain(got)}", flush=True)


if __name__ == "__main__":
    main()
