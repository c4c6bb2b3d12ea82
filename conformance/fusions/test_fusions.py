"""Short chains of ops that are each correct alone, but that a compiler has fused incorrectly."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("fusions", one_frontend=True)

NESTED_REDUCTIONS = {
    "centred-sum": lambda x, y: ((x - x.sum(1, True)) * y).sum(),
    "soft-cross-entropy": lambda x, y: (x.log_softmax(1) * y).sum(),
    "softmax-down-columns": lambda x, y: (x.softmax(0) * y).mean(),
    "largest-log-probability": lambda x, y: x.log_softmax(1).amax((0, 1)),
    "norm-then-pool": lambda x, y: (F.layer_norm(x, x.shape[-1:]) * y).mean((-2, -1)),
}
for name, function in NESTED_REDUCTIONS.items():
    for shape in ((2, 3), (2, 3, 4)):
        cases.add(f"{name}/rank-{len(shape)}", function, Random(*shape), Random(*shape), segments=1)

ON_AN_IMAGE = {
    "relative-to-the-first": lambda x: (x - x[..., :1]).square().sum(1),
    "similar-to-the-first": lambda x: (x[0, 0] @ x[0, 0, :1].T, (x * x[:, :, :1]).sum(-1)),
    "short-softmax-then-norm": lambda x: F.layer_norm(x.softmax(0), x.shape[-1:]),
    "short-norm-then-softmax": lambda x: F.layer_norm(x.mT, x.shape[2:3]).softmax(1),
    "centred-then-gated": lambda x: (y := x - x.mean((2, 3), True)) * y.sum(1, True).tanh(),
    "flip-of-a-mean": lambda x: x.mean((1, 2, 3), True).flip(1),
    "every-other-mean": lambda x: (x.mean(1, True)[..., ::2], x.sum(3, True)[:, 1::3]),
    "mirrored-sum": lambda x: x.sum(1, True).flip(3),
}
for name, function in ON_AN_IMAGE.items():
    cases.add(name, function, Random(2, 9, 3, 8), segments=1)


class SumsOfOneTerm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(1, 8, 1, padding=1), nn.Linear(1, 4, bias=False)

    def forward(self, x):
        x = x.amax(2, True)
        y = (x.abs() + 1).log()
        return self.conv(x), y.softmax(2), self.linear(4 - F.softplus(y))


for dtype in (torch.float32, torch.bfloat16):
    model, x = Net(SumsOfOneTerm, dtype), Random(1, 3, 1, dtype=dtype)
    cases.add(f"sums-of-one-term/{dtype}", model, x, segments=1)


class Between(nn.Module):
    """An op between two convolutions, which a compiler may fold into their reads and writes."""

    def __init__(self, step):
        super().__init__()
        self.first, self.step, self.second = nn.Conv2d(16, 16, 1), step, nn.Conv2d(16, 8, 3, 2)

    def forward(self, x):
        return self.second(self.step(self.first(x)))


def joined_channels_last(x):
    x = x.permute(0, 2, 3, 1)
    return torch.cat([x, x.relu()], 1).permute(0, 3, 1, 2)


BETWEEN_CONVOLUTIONS = {
    "pad": lambda x: F.pad(x, (0, 1, 0, 1)),
    "circular-pad": lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
    "crop": lambda x: x[:, :, 1:, :-2],
    "every-other": lambda x: x[:, :, ::2],
    "join-sideways": lambda x: torch.cat([x, x.relu()], 3),
    "join-channels-last": joined_channels_last,
    "join-pooled": lambda x: torch.cat([F.avg_pool2d(x, 2), F.avg_pool2d(x, 2, 2, 1)[..., 1:]], 2),
    "join-channels": lambda x: torch.cat([x, x.relu()], 1)[:, 8:24],
    "transpose": lambda x: x.mT,
    "hardswish": F.hardswish,
    "excite": lambda x: (y := F.hardswish(x)) * y.mean((2, 3), True).sigmoid(),
}
for name, step in BETWEEN_CONVOLUTIONS.items():
    for dtype in (torch.float32, torch.float16):
        model, x = Net(partial(Between, step), dtype), Random(2, 16, 8, 8, dtype=dtype)
        cases.add(f"{name}-between-convolutions/{dtype}", model, x, segments=1)


class Pooled(nn.Module):
    """The sums over the image overflow float16, but the means do not."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        mean = self.first(x).relu().mean((2, 3), True)
        return mean.flatten(1), F.hardswish(self.second(mean / 256))


LARGE = Random(2, 8, 30, 32, dtype=torch.float16, within=(500, 900))
cases.add("mean-of-a-convolution", Net(Pooled, torch.float16), LARGE, segments=1)


class AfterLinear(nn.Linear):
    def __init__(self, step):
        super().__init__(64, 64)
        self.step = step

    def forward(self, x):
        return self.step(super().forward(x), x)


AFTER_A_LINEAR_LAYER = {
    "scaled-relu": lambda y, x: y.relu() * 3,
    "squared-relu": lambda y, x: y.relu().square(),
    "rounded-and-widened": lambda y, x: y.bfloat16().float(),
    "hardswish": lambda y, x: F.hardswish(y),
    "gelu-gate": lambda y, x: F.gelu(y) * x,
    "relu-times-its-input": lambda y, x: y * y.relu(),
}
for name, step in AFTER_A_LINEAR_LAYER.items():
    for dtype in (torch.float32, torch.float16):
        model, x = Net(partial(AfterLinear, step), dtype), Random(32, 64, dtype=dtype)
        cases.add(f"{name}-after-linear/{dtype}", model, x, segments=1)
