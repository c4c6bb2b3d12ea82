"""Layers that real models use, at a dynamic batch, length or image size."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Branching, Cases, Dynamic, Guarded, Net, Random

cases = Cases("dynamic-layers", one_frontend=True)
BATCH, LENGTH, SIDE = Dynamic(1, 3, 5), Dynamic(2, 7, 20), Guarded(6, 9, 14)


def add(name, build, *shapes, **fields):
    for dtype, tier in ((torch.float32, "standard"), (torch.float16, "full")):
        inputs = [Random(*shape, dtype=dtype) for shape in shapes]
        cases.add(f"{name}/{dtype}", Net(build, dtype), *inputs, segments=1, tier=tier, **fields)


add("group_norm", partial(nn.GroupNorm, 4, 8), (BATCH, 8, 5, 6))
add("instance_norm", partial(nn.InstanceNorm2d, 3, affine=True), (BATCH, 3, SIDE, 6))
for width in (4, 8):
    grouped = partial(nn.Conv2d, 13 * width, 13 * width, 3, padding=1, groups=13)
    side = Guarded(6, 14, 18)
    add(f"narrow-groups/{width}", grouped, (Dynamic(1, 2, 4), 13 * width, side, side))


def two_windows(groups):
    """Layers that differ only in their window, which a cache of kernels could confuse."""
    sizes = [(3, 1), (5, 1), (3, 1), (5, 2), (5, 1)]
    layers = [nn.Conv2d(96, 96, size, stride, size // 2, groups=groups) for size, stride in sizes]
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.Conv2d(96, 96, 1), nn.ReLU())))


for groups in (1, 96):
    add(f"two-windows/{groups}", partial(two_windows, groups), (Dynamic(1, 2, 4), 96, side, side))


class Downsampling(nn.Module):
    """The first block of ResNet-50's last stage. At this size, its last two kernels can overlap."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1024, 512, 1), nn.Conv2d(512, 512, 3, 2, 1), nn.Conv2d(512, 2048, 1)
        self.long = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
        self.short = nn.Conv2d(1024, 2048, 1, 2)

    def forward(self, x):
        return (self.long(x) + self.short(x)).relu()


FEATURES = Random(2, 1024, 14, 14)
cases.add("sum-of-convolutions", Net(Downsampling), FEATURES, more=[[FEATURES]] * 20, tier="full")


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


def shifted_windows(x):
    padded = F.pad(x, (0, 0, 0, -x.shape[0] % 4))
    return padded.roll(-2, 0).reshape(-1, 4, 3).softmax(1).flatten(0, 1).roll(2, 0)[: x.shape[0]]


# The three sizes that are called lie on different sides of what each function tests.
for name, function in {
    "shifted-windows": shifted_windows,
    "sliding-window": lambda x: x[-6:].softmax(0),
    "threshold": lambda x: x.sin() if x.shape[0] > 8 else x.cos(),
    "parity": lambda x: x.sin() if x.shape[0] % 2 else x.cos(),
    "largest-size": lambda x: x.sin() if x.shape[0] == 12 else x.cos(),
    "size-one": lambda x: x.sin() if x.shape[0] == 1 else x.cos(),
}.items():
    cases.add(f"every-size/{name}", function, Random(Branching(1, 5, 12), 3))


@dataclasses.dataclass
class Sampling:
    temperature: float
    keep: int


def sample(logits, settings):
    return (logits / settings.temperature).topk(settings.keep).values.softmax(-1)


cases.add("dataclass-argument", sample, Random(BATCH, 9), Sampling(0.7, 3))


TERMS = Dynamic(2, 8, 19)
cases.add(
    "matmul-of-logarithms",  # a kernel that pads the terms must do so after `log`
    lambda a, b: a.log() @ b,
    Random(16, TERMS, within=(1, 2)),
    Random(TERMS, 16),
)
