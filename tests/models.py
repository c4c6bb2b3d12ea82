"""Small models and shorthands that the tests share."""

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler.torch_compile.backend import graphs_run_by

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def conv_net():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    model[1].running_mean.uniform_(-1, 1)
    return model.eval()


def build(model, *inputs, **options):
    """Compile a module or a function, with no segment too small and no failure hidden."""
    module = model if isinstance(model, nn.Module) else Function(model)
    options = {"min_block_size": 1, "pass_through_build_failures": True, **options}
    return refcompiler.compile(module, inputs=inputs, **options)


def ranged(low, opt, high, *rest, **arguments):
    """An `Input` whose first dimension is dynamic."""
    shapes = [(size, *rest) for size in (low, opt, high)]
    return refcompiler.Input(
        min_shape=shapes[0], opt_shape=shapes[1], max_shape=shapes[2], **arguments
    )


def reloaded(compiled, folder):
    refcompiler.save(compiled, folder / "module")
    return refcompiler.load(folder / "module")


def children(module):
    return [name for name, _ in module.named_children()]


def accelerated_ops(compiled):
    segments = [ops for graph in graphs_run_by(compiled) for ops in graph.summary.segments.values()]
    return [op for ops in segments for op, count in ops.items() for _ in range(count)]


def assert_close_at_tf32(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=3e-3, atol=3e-3)
