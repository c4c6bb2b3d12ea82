"""What the tests of autocast share."""

import pytest
import torch

from .models import build

X = torch.linspace(-2, 2, 64).view(4, 16)
QUIET, LOUD = torch.ones(4, 16), torch.full((4, 16), 30.0)
both_frontends = pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])


def mixed(model, *inputs, **options):
    return build(model, *inputs, enable_autocast=True, device="cpu", **options)


def square(x):
    return x * x
