"""What the code after a graph break can see of a graph that has gradients."""

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Random

cases = Cases("training/graph-breaks")


def requires_grad(x, y):
    """A result needs a gradient exactly when eager's does."""
    product = x * y
    with torch.no_grad():
        frozen = x + y
    results = [product, product.detach(), x.detach().T, frozen, (x > y).float(), torch.ones_like(x)]
    torch._dynamo.graph_break()
    return [z + (1 if z.requires_grad else -1) for z in results]


def equal_results(x, y):
    """Equal expressions may be merged, but a write to one result must not reach the other."""
    first, second = x @ y + 1, x @ y + 1
    torch._dynamo.graph_break()
    return first.mul_(2), second * y


@torch.compiler.disable
def _shares_memory(results):
    places = torch.tensor([z.untyped_storage().data_ptr() for z in results])
    return (places[:, None] == places).to(results[0].device)


def shared_memory(x, y):
    """Results share memory with each other, and with the inputs, exactly where eager's do."""
    kept = x.exp()
    results = [kept, kept.T, x.exp(), kept.clone(), x @ y, x @ y, x + 0, x * 1, x[1:], x, y]
    return _shares_memory(results), kept * y


class _ClearsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.save_for_backward(state)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].mul_(0)
        return gradient * 3, None


def write_in_backward(x, y):
    """The write must wait for the backward pass, although it needs no gradient."""
    state = y.detach() + 1
    torch._dynamo.graph_break()
    result = _ClearsInBackward.apply(x, state)
    torch._dynamo.graph_break()
    return result + state


def _step(x, y):
    torch._dynamo.graph_break()
    return (x * y).sin()


def one_graph_twice(x, y):
    """`_step` is compiled once and runs twice. Each run keeps its saved tensors and gradients."""
    a, b, c, d = x * 2, y + 1, y * 3, x - 1
    return _step(a, b) + _step(c, d)


def random_masks(x, y):
    """These sums and their gradients are the same for every mask, if both passes use one."""
    x = x.exp()
    results = F.dropout(x), x * 2 * (torch.rand_like(x) < 0.5), x * 2 * (torch.randn_like(x) < 0)
    torch._dynamo.graph_break()
    return [(z + x * 2 * (z == 0)) * y for z in results]


def _update_in_place(view, term):
    torch._dynamo.graph_break()
    view.mul_(3).add_(term)
    torch._dynamo.graph_break()


def write_to_a_view(x, y):
    """A graph that gets only the view must still update its base, and the base's gradient."""
    base = x * 2
    _update_in_place(base[1:], y[0])
    return base * y


for function in (
    requires_grad,
    equal_results,
    shared_memory,
    write_in_backward,
    one_graph_twice,
    random_masks,
    write_to_a_view,
):
    name, operands = function.__name__.replace("_", "-"), (Random(4, 4), Random(4, 4))
    cases.add(name, function, *operands, breaks_graph=True, may_fall_back=True, training=True)
