"""Layers that real models use, at a dynamic batch, length or image size."""

from functools import partial

import torch
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random

cases = Cases("dynamic-layers", one_frontend=True)
BATCH, LENGTH, SIDE = Dynamic(1, 3, 5), Dynamic(2, 7, 20), Guarded(6, 9, 14)


def add(name, build, *shapes, **fields):
    for dtype, tier in ((torch.float32, "standard"), (torch.float16, "full")):
        inputs = [Random(*shape, dtype=dtype) for shape in shapes]
        cases.add(f"{name}/{dtype}", Net(build, dtype), *inputs, segments=1, tier=tier, **fields)


add("group_norm", partial(nn.GroupNorm, 4, 8), (BATCH, 8, 5, 6))
add("instance_norm", partial(nn.InstanceNorm2d, 3, affine=True), (BATCH, 3, SIDE, 6))


class OneToken(nn.Module):
    """The tail of a language model's prefill, which needs the logits of one token only."""

    def __init__(self, project):
        super().__init__()
        self.mix, self.norm, self.head = nn.Linear(32, 32), nn.RMSNorm(32), nn.Linear(32, 50)
        self.project = project

    def forward(self, x):
        return self.project(self.head, self.norm(x + self.mix(x)))


for name, project in {
    "last": lambda head, x: head(x[:, -1:]),
    "first": lambda head, x: head(x[:, 0].tanh()),
    "as-column": lambda head, x: head.weight @ x[0, -1],
}.items():
    add(f"one-token/{name}", partial(OneToken, project), (1, LENGTH, 32))
