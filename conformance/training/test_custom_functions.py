"""Subclasses of `torch.autograd.Function`: each way to write one, and each way to use its results.

No backward pass here is the derivative of its forward pass, so a backend must really call it.
"""

import functools

import torch

from refcompiler.testing.cases import Cases, Random

cases = Cases("training/custom-functions", one_frontend=True)


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y, x - y

    @staticmethod
    def backward(ctx, of_first, of_second):
        a, b = ctx.saved_tensors
        return of_first * a - of_second, of_first + of_second * b


class UpdatesItsResult(Plain):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        product = x @ y
        product += 1
        return product, x - y


class SavesItsResults(Plain):
    @staticmethod
    def forward(ctx, x, y):
        results = x.tanh(), y.exp()
        ctx.save_for_backward(*results)
        return results


class SavesIntermediates(Plain):
    @staticmethod
    def forward(ctx, x, y):
        a, b = x.sin(), y.cos()
        ctx.save_for_backward(b, a.T)
        return a * 2, a + b


class ReturnsItsOperands(Plain):
    """As a gradient reversal or a straight-through estimator does."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x.view_as(x), y.clone()


class HasAResultWithoutGradient(Plain):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        rounded = x.round()
        ctx.mark_non_differentiable(rounded)
        return rounded, x * y


class SetsUpItsContextApart(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return x + y, x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = -0.5

    @staticmethod
    def backward(ctx, of_first, of_second):
        return None, of_first * ctx.scale + of_second


FUNCTIONS = {
    "plain": Plain,
    "updates-its-result": UpdatesItsResult,
    "saves-its-results": SavesItsResults,
    "saves-intermediates": SavesIntermediates,
    "returns-its-operands": ReturnsItsOperands,
    "result-without-gradient": HasAResultWithoutGradient,
    "separate-context": SetsUpItsContextApart,
}
USES = {
    "both-results": lambda f, x, y: [z * 2 for z in f.apply(x, y)],
    "returned": lambda f, x, y: f.apply(x, y),
    "second-result": lambda f, x, y: f.apply(x * 2, y)[1] + x,
    "frozen-operand": lambda f, x, y: sum(f.apply(x.detach(), y)),
    "twice": lambda f, x, y: sum(f.apply(*f.apply(x / 2, y / 2))),
}
for name, function in FUNCTIONS.items():
    for use, program in USES.items():
        model = functools.partial(program, function)
        operands = Random(4, 4), Random(4, 4)
        cases.add(f"{name}/{use}", model, *operands, may_fall_back=True, training=True)
