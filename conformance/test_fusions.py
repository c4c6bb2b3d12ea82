"""Short chains whose ops are each right alone, and which a compiler has fused wrongly."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("fusions")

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
}
for name, function in ON_AN_IMAGE.items():
    cases.add(name, function, Random(2, 9, 3, 8), segments=1)


def padded_between_convolutions():
    return nn.Sequential(nn.Conv2d(16, 24, 1), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(24, 32, 3, 2))


for dtype in (torch.float32, torch.float16):
    cases.add(
        f"padded-between-convolutions/{dtype}",
        Net(padded_between_convolutions, dtype),
        Random(1, 16, 16, 16, dtype=dtype),
        segments=1,
    )
