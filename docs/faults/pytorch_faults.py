"""Silent faults of PyTorch's tracing and decompositions. Arguments select faults by name."""

import sys
from copy import deepcopy

import torch
import torch.nn.functional as F
from functorch.compile import aot_function, nop
from torch import tensor
from torch._decomp import core_aten_decompositions
from torch.utils._pytree import tree_leaves


def dynamo(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")


def aot_eager(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def core_aten(function):
    return aot_function(function, nop, decompositions=core_aten_decompositions())


def aot_autograd(function):
    return aot_function(function, nop)


def exported(function):
    class Program(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    return lambda *args: torch.export.export(Program(), args).module()(*args)


def observe(f, *args):
    """The result, or a gradient if the first input requires one. Element `i` has the weight `i`."""
    result = f(*args)
    if not args[0].requires_grad:
        return result
    weights = torch.arange(float(result.numel())).view(result.shape)
    return torch.autograd.grad(result, args[0], weights)[0]


def read_then_write(x, scale):
    y = x * (scale * 2)
    scale.add_(1)
    return y


def write_through_unfold(x):
    y = x.clone()
    y.unfold(0, 1, 2).add_(1)
    return y


EYE = torch.eye(2)[None, None]
FAULTS = {
    "negative_base": (dynamo, lambda x: (-2) ** x, tensor([2.0])),
    "l1_weight": (
        exported,
        lambda x, y, w: F.l1_loss(x, y, reduction="sum", weight=w),
        tensor([1.0, 2.0]),
        torch.zeros(2),
        tensor([10.0, 0.0]),
    ),
    "multilabel_margin": (
        aot_autograd,
        F.multilabel_margin_loss,
        torch.zeros(1, 3),
        tensor([[0, -1, 2]]),
    ),
    "recomputed_after_write": (
        aot_eager,
        read_then_write,
        torch.ones(2, requires_grad=True),
        torch.ones(2),
    ),
    "merged_zeros": (
        aot_eager,
        lambda x: x / (x.detach() * 0.0) - x / (x.detach() * -0.0),
        torch.ones(2, requires_grad=True),
    ),
    "unfold_write": (aot_autograd, write_through_unfold, torch.ones(3)),
    "unfold_gradient": (
        aot_autograd,
        lambda x: x.clone().unfold(0, 2, 1),
        torch.zeros(3, requires_grad=True),
    ),
    "attention_gradient": (
        core_aten,
        F.scaled_dot_product_attention,
        EYE.clone().requires_grad_(),
        EYE.clone(),
        EYE * tensor([1.0, 5.0]),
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
        trace, function, *args = FAULTS[name]
        try:
            want = observe(function, *deepcopy(args))
            got = observe(trace(function), *args)
        except Exception as error:
            print(f"{name}: ERROR, not confirmed: {error!r:.300}")
            continue
        print(f"{name}: {'DIFFERS' if differs(want, got) else 'same'}")
        print(f"  eager:   {plain(want)}\n  backend: {plain(got)}", flush=True)


if __name__ == "__main__":
    main()
