"""Silent faults of Inductor on the CPU. Arguments select faults by name."""

import sys
from copy import deepcopy
from math import inf, nan

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import tensor
from torch.utils._pytree import tree_leaves


class Frozen(torch.nn.Module):
    """A function of an input and weights, to be compiled with freezing."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, x):
        return self.function(x, *self.weights)


def compiled(function):
    torch.compiler.reset()
    torch._inductor.config.freezing = isinstance(function, Frozen)
    return torch.compile(function, options={"compile_threads": 1})


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def added_then_filled(x, index, terms):
    total = x.index_add(0, index, terms)
    x.fill_(1)
    return total


@torch.no_grad()
def call(f, *args):
    return f(*args)


def inputs_afterwards(f, *args):
    f(*args)
    return args


def shares_memory(f, x):
    return tensor(f(x).data_ptr() == x.data_ptr())


# How to observe a fault that one call's result does not show.
OBSERVERS = {"swap_inputs": inputs_afterwards, "times_ones_aliases": shares_memory}
FAULTS = {
    "swap_inputs": (swap, tensor([1.0, 2.0]), tensor([3.0, 4.0])),
    "index_add_overwritten": (added_then_filled, torch.zeros(2), tensor([0]), tensor([5.0])),
    "times_ones_aliases": (lambda x: torch.ones(2) * x, tensor([1.0, 2.0])),
    "times_zero": (lambda x: x * 0, tensor([nan, inf])),
    "uint8_any": (lambda x: x.any(), tensor([0, 2], dtype=torch.uint8)),
    "int32_einsum": (
        lambda x, y: torch.einsum("ijk,ik->j", x, y),
        torch.ones(1, 2, 3).int(),
        torch.ones(1, 3).int(),
    ),
    "pool_index": (
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[1],
        torch.full((1, 1, 4, 4), -inf),
    ),
    "floor_divide": (lambda x, y: x // y, tensor([1.0]), tensor([0.1])),
    "as_strided_slice": (
        lambda x: (x + 1)[1:, 1:].as_strided((2,), (2,)) * 2,
        torch.arange(9.0).view(3, 3),
    ),
    "argmax_transposed": (lambda x: (x.T + 1).argmax(), tensor([[0.0, 9.0], [2.0, 3.0]])),
    "cumsum_dtype": (
        lambda x: torch.full((3,), 0.5).cumsum(0, dtype=torch.int64) + x,
        tensor([0, 0, 0]),
    ),
    "attention_softmax_dim": (
        lambda q: (q @ q.transpose(-2, -1) / 2).softmax(-2) @ q,
        torch.arange(4.0).view(1, 1, 2, 2),
    ),
    "frozen_add_alpha": (
        Frozen(
            lambda x, w, b, c: torch.add(F.conv2d(x, w, b), c, alpha=10),
            torch.ones(2, 1, 1, 1),
            torch.zeros(2),
            torch.ones(2, 1, 1),
        ),
        torch.ones(1, 1, 1, 1),
    ),
    "frozen_deconv_scale": (
        Frozen(
            lambda x, w, c: F.conv_transpose2d(x, w) * c,
            torch.ones(2, 2, 1, 1),
            tensor([1.0, 10.0]).view(2, 1, 1),
        ),
        torch.ones(1, 2, 1, 1),
    ),
    "frozen_relu_nan": (
        Frozen(lambda x, w: F.conv2d(x, w).relu(), torch.ones(2, 1, 1, 1)),
        torch.full((1, 1, 1, 1), nan),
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
