"""Programs with parts that a backend cannot treat as plain ops: custom ops, branches and scopes."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from refcompiler.testing.cases import Cases, Random

X = Random(4, 4)


@torch.library.custom_op("refcompiler_conformance::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    before = total.clone(memory_format=torch.contiguous_format)
    total.add_(x.flip(0), alpha=scale)
    return before


@accumulate.register_fake
def _(total, x, scale=1.0):
    return total.new_empty(total.shape)


@torch.library.custom_op("refcompiler_conformance::memory_order", mutates_args=())
def memory_order(x: torch.Tensor) -> torch.Tensor:
    """Reads a dense operand as a kernel that is handed a pointer would."""
    return x.as_strided([x.numel()], [1]).clone()


@memory_order.register_fake
def _(x):
    return x.new_empty(x.numel())


@torch.library.custom_op("refcompiler_conformance::exchange", mutates_args=["parts", "spare"])
def exchange(parts: list[torch.Tensor], spare: torch.Tensor | None, *, step: int = 1) -> None:
    """Has no result, so only its writes keep it in a graph."""
    for number, part in enumerate(parts, start=1):
        part.mul_(2).add_(number * step)
    if spare is not None:
        spare.copy_(parts[0].flip(0))


def writes_a_list(x, y):
    z, spare = x * 2, torch.empty_like(y)
    before = z.sin()
    exchange([z, y], spare, step=3)
    exchange([spare], None)
    return before, z.sin(), spare


def writes_views_of_one_tensor(x, y):
    z = x + y
    exchange([z[1], z[:, 2], z[2:, ::2].T], x[3])
    return z, x * 2


def writes_equal_values_apart(x, y):
    """A backend that merges equal expressions must see that these no longer are."""
    first, second = x + y, x + y
    exchange([first], None)
    return first * second, accumulate(second, y), accumulate(second, y)


def accumulates_into_a_view(x, y):
    z = x * 2
    old = z.sum(0)
    return old, accumulate(z[1:3], y[:2], scale=0.5), accumulate(z.T, y), z + 1


def keeps_a_copy(x, y):
    copy = x.clone()
    accumulate(copy, y)
    accumulate(copy, y)
    return copy, x + 1


def accumulates_into_constants(x, y):
    """A backend that folds constants must see that these no longer are."""
    totals = torch.zeros_like(x), x.new_full(x.shape, 2), torch.eye(4, device=x.device)
    for total in totals:
        accumulate(total, y)
    return [total * x for total in totals]


custom_ops = Cases("custom-ops")
for name, function in {
    "writes-an-input": lambda x, y: (accumulate(x, y), x * 2),
    "result-unused": lambda x, y: (accumulate(x, y, 3.0), y * 2)[1],
    "writes-views": accumulates_into_a_view,
    "writes-a-copy-twice": keeps_a_copy,
    "writes-constants": accumulates_into_constants,
    "writes-a-list": writes_a_list,
    "writes-views-of-one-tensor": writes_views_of_one_tensor,
    "writes-equal-values-apart": writes_equal_values_apart,
    "reads-strides": lambda x, y: (memory_order(x.T + 1), memory_order(x + y.T)),
}.items():
    custom_ops.add(name, function, X, X, may_fall_back=True)


def branches(x, y):
    shared = x * 2
    first = torch.cond(y[0, 0] > 0, lambda a, b: a - b, lambda a, b: b.t() @ a, (shared, y))
    second = torch.cond(y[0, 0] > 0, lambda a, b: a * b, lambda a, b: b - a + shared, (y, first))
    return first, second, shared


def loop(x, y):
    def step(count, a, b):
        return count + 1, b.clone(), a + b * x

    limit = (y[0, 0] > 0) * 3  # so that some calls never enter the loop
    start = (torch.zeros_like(limit), x * 2, y + 1)
    return [z * 2 for z in torch.while_loop(lambda count, *_: count < limit, step, start)]


control_flow = Cases("control-flow")
UP, DOWN = Random(4, 4, within=(0.5, 2)), Random(4, 4, within=(-2, -0.5))
control_flow.add("two-branches", branches, X, UP, more=[(X, DOWN)], may_fall_back=True)
control_flow.add("loop", loop, X, UP, more=[(X, DOWN)], may_fall_back=True)


class ReversesGradient(torch.autograd.Function):
    """Its backward pass is not the derivative of its forward pass."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * 2, y.sin()

    @staticmethod
    def backward(ctx, of_first, of_second):
        [y] = ctx.saved_tensors
        return -of_first * y, of_second + 1


def without_gradients(x, y):
    with torch.no_grad():
        scale = x.exp()
    return x.exp() * scale * y


def in_float32_under_autocast(x, y):
    """Only the inner product is returned, so it shows if the inner scope was ignored."""
    with torch.autocast(x.device.type, torch.bfloat16):
        doubled = x * 2
        with torch.autocast(x.device.type, enabled=False):
            return doubled @ y


def writes_after_saving(x, y):
    z = x * 2
    result = z.clone().sin() * y
    z.add_(1)
    return result, z.cos()


# These matter mostly to the backward pass, so they are training cases too.
SCOPES = {
    "custom-backward": lambda x, y: ReversesGradient.apply(x, y)[0] * y,
    "checkpoint": lambda x, y: checkpoint(lambda a: F.gelu(a @ y), x * 2, use_reentrant=False) * x,
    "no-grad": without_gradients,
    "autocast-off": in_float32_under_autocast,
    "write-after-saving": writes_after_saving,
    "one-result-twice": lambda x, y: ((z := x * y), z, z[1], x),
    "frozen-operand": lambda x, y: (
        F.linear(x.detach(), y, x[0]),
        F.layer_norm(x, [4], y[0].detach(), y[1]),
    ),
}
scopes = Cases("scopes")
for name, function in SCOPES.items():
    scopes.add(name, function, X, X, may_fall_back=True)
