"""Call structure, strides, aliasing and mutation are as in eager."""

from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("semantics")
X = Random(4, 8)
Pair = namedtuple("Pair", "first second")

cases.add(
    "nested-inputs", lambda xs, by: xs[0] * by["a"] - xs[1][0], [X, (X,)], {"a": X}, tier="quick"
)
cases.add("nested-outputs", lambda x: {"sum": x.sum(), "parts": [x + 1, (x * 2, None)]}, X)
cases.add("named-tuple-output", lambda x: Pair(x + 1, x * 2), X)
cases.add("one-element-tuple", lambda x: (x + 1,), X)
cases.add(
    "keywords",
    lambda x, *, shift, gain, rectify: (x * gain - shift).relu() if rectify else x,
    X,
    kwargs={"rectify": True, "gain": X, "shift": X},
)
cases.add(
    "plain-values",
    lambda x, n, scale, mode, unset: x * scale + n + len(mode),
    X,
    3,
    0.5,
    "ab",
    None,
)
cases.add("unused-input", lambda x, unused: x + 1, X, X)
cases.add("zero-dim", lambda x, y: x * y + 1, Random(), Random())
cases.add("empty", lambda x: (x + 1, x.sum(0), x.prod(), x.mean(), x.T @ x), Random(0, 3))
cases.add("empty-slice", lambda x: torch.cat([x[:, :0] * 2, x], 1) + x[4:].sum(), X, segments=1)
cases.add(
    "empty-index",
    lambda x, i: (x[i], x.index_fill(0, i, 1) * 2),
    X,
    Random(0, dtype=torch.int64),
    segments=1,
)
cases.add("cat-with-empty", lambda past, x: torch.cat([past, x]) * 2, Random(0, 8), X, segments=1)
cases.add("eight-dimensions", lambda x: x + 1, Random(*[2] * 8), segments=1)
cases.add("nine-dimensions", lambda x: x + 1, Random(*[2] * 9), may_fall_back=True)

LAYOUTS = {
    "transposed": Random(8, 4, then=torch.t),
    "strided": Random(4, 16, then=lambda x: x[:, ::2]),
    "offset": Random(33, then=lambda x: x[1:].view(4, 8)),
    "broadcast": Random(1, 8, then=lambda x: x.expand(4, 8)),
}
for name, layout in LAYOUTS.items():
    cases.add(f"strides/{name}", lambda x: x.reshape(-1).cumsum(0), layout, more=[(X,)])
    cases.add(f"strides/{name}-later", lambda x: x.reshape(-1).cumsum(0), X, more=[(layout,)])
cases.add(
    "strides/channels-last",
    Net(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())),
    Random(2, 3, 6, 6, then=lambda x: x.contiguous(memory_format=torch.channels_last)),
    segments=1,
)
ON_ANY_LAYOUT = {
    "pools": lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2)),
    "norms": lambda x: (F.batch_norm(x, x[0, :, 0, 0], x[1, :, 0, 0].exp()), x.softmax(1)),
    "sums": lambda x: (x.sum(1), x[:, :1].expand_as(x).sum(1), x[0, :, 0] @ x[1, :, 1].T),
}
for name, function in ON_ANY_LAYOUT.items():
    channels_last = Random(2, 4, 6, 12, then=lambda x: x.movedim(3, 1))
    cases.add(f"strides/channels-last-{name}", function, channels_last)
cases.add("strides/transposed-factors", torch.matmul, *[Random(8, 8, then=torch.t)] * 2)
cases.add("empty-truths", lambda x: (x.all(), x.any(), x.all(0)), Random(0, 3, dtype=torch.bool))
cases.add(
    "strides/as_strided",
    lambda x: (x.T + 1)[1:].as_strided((3, 3), (2, 1), 1) * 2,
    X,
    segments=1,
)
cases.add(
    "strides/as_strided-keeps-the-offset",
    lambda x: (x + 1)[1:, 2:].as_strided((2, 4), (9, 2)) * 2,
    X,
    segments=1,
)
cases.add(
    "strides/as_strided-of-an-input",
    lambda x: x.as_strided((3, 3), (2, 1)) * 2,
    X,
    more=[(LAYOUTS["strided"],), (LAYOUTS["offset"],)],
    may_fall_back=True,
)

ALIASING = {
    "returns-its-input": lambda x: (x, x + 1),
    "returns-a-view": lambda x: (x[1:].T, x + 1),
    "returns-twice": lambda x: (x + 1,) * 2,
    "outputs-overlap": lambda x: ((y := x + 1), y[0], y.flatten()),
    "split-outputs": lambda x: (x + 1).split(2),
    "equal-outputs-are-apart": lambda x: (x + 1, x + 1),
    "neutral-ops-copy": lambda x: (x * 1, x + 0, x.clone(), torch.cat([x])),
    "idle-ops-do-not-copy": lambda x: (x.contiguous(), x.float(), -x),
    "views-of-two-tensors": lambda x: torch.broadcast_tensors((x + 1)[:, :1], x),
    "undeclared-views": lambda x: torch.unsafe_split(x, 2),
    "constant-output": lambda x: (x + 1, torch.ones(3, device=x.device)),
}
for name, function in ALIASING.items():
    cases.add(
        f"aliasing/{name}", function, X, tier="quick" if name == "outputs-overlap" else "standard"
    )

# Each of these is a new tensor object, so a caller may reshape it in place and no other.
IDLE_VIEWS = {
    "view": lambda y: y.view(4, 8),
    "expand": lambda y: y.expand(4, 8),
    "permute": lambda y: y.permute(0, 1),
    "transposed-twice": lambda y: y.T.T,
    "squeeze": lambda y: y.squeeze(),
    "detach": lambda y: y.detach(),
}
cases.add(
    "aliasing/idle-views-are-new-objects",
    lambda x: {name: (y := x + n, view(y)) for n, (name, view) in enumerate(IDLE_VIEWS.items())},
    X,
    observe=lambda pairs, x: {name: (a, b, a is b) for name, (a, b) in pairs.items()},
)


def through_view(x):
    y = x + 1
    before, view = y.sum(), y.view(-1)
    view.mul_(2)
    return before, y - x


def view_sees_write(x):
    y = x + 1
    row = y[0]
    y.relu_()
    return row * 2


def assign(x):
    y = x.clone()
    y[1] = 7
    y[:, 2:4] = x[:, :2]
    return y


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return x - y


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        before = x + self.total
        self.total.add_(x.sum(0))
        return before, self.total * 2


class Training(nn.Module):
    """Updates its running statistics, then uses them."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        statistics = self.norm.running_mean, self.norm.running_var
        return F.batch_norm(x, *statistics, training=True) + F.batch_norm(x, *statistics)


cases.add("mutation/intermediate", lambda x: (x + 1).relu_().mul_(x), X, segments=1)
cases.add("mutation/through-view", through_view, X, segments=1)
cases.add("mutation/view-sees-write", view_sees_write, X, segments=1)
cases.add("mutation/assign", assign, X, segments=1)
cases.add("mutation/shape", lambda x: (x + 1).unsqueeze_(0).transpose_(1, 2) * 2, X, segments=1)
cases.add("mutation/input", lambda x: x.add_(1) * 2, X, segments=1, tier="quick")
cases.add("mutation/input-returned", lambda x: x.mul_(2), X, segments=1)
cases.add("mutation/input-row", lambda x: x[1].neg_().sum(), X, segments=1)
cases.add("mutation/strided-input", lambda x: x.add_(1).sum(0), LAYOUTS["strided"], segments=1)
ROWS = Random(2, dtype=torch.int64, within=(0, 2), then=lambda i: i * 2 + i.new_tensor([-4, 1]))
WRITES = {
    "by-index": lambda x, i: x.index_put_((i,), -x[:2]).sum(0),
    "by-mask": lambda x, i: x.__setitem__(x > 0, 0.5) or x * 2,
    "by-row-mask": lambda x, i: x.__setitem__(x[:, 0] > 0, x[0] * 2) or x.sum(1),
    "by-column": lambda x, i: x.T.index_add_(1, i % 4, x[:2].T * 2).sum(1),
    "diagonal": lambda x, i: x.diagonal(1).zero_().sum() + x,
    "step-slice": lambda x, i: x[:, 1::3].mul_(3).sum() + x,
    "out-argument": lambda x, i: torch.atan2(x[0], x[1], out=x[2]) * 2,
}
for name, function in WRITES.items():
    cases.add(f"mutation/{name}", function, X, ROWS)
cases.add("mutation/swap-inputs", swap, X, X)
cases.add("mutation/buffer", Net(Counter), X, segments=1)
cases.add("mutation/running-statistics", Net(Training), X, may_fall_back=True)

cases.add(
    "random/draws-differ",
    lambda x: (x + torch.rand(4, 8, device=x.device), x + torch.rand(4, 8, device=x.device)),
    X,
    observe=lambda outputs, x: (
        torch.equal(*outputs),
        [((y - x - 0.5).abs() < 0.501).all() for y in outputs],
    ),
    may_fall_back=True,
)
cases.add("random/unread-draw", lambda x: (torch.rand(()), x + 1)[1], X, segments=1)
cases.add(
    "constants-on-the-cpu",
    lambda x: (x / torch.tensor(3.0).sqrt())[torch.tensor([2, 0])].masked_fill(
        x[:2] > 0, torch.tensor(2)
    ),
    X,
    segments=1,
)
cases.add(
    "branches-in-the-graph",
    lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x * 2,)) + 1,
    Random(4, 8, within=(1, 2)),
    more=[(Random(4, 8, within=(-2, -1)),)],
    may_fall_back=True,
)
cases.add("shape-from-data", lambda x: (x * 2).relu().nonzero().sum(0) + 1, X, may_fall_back=True)


class WithImageWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 3, padding=1)
        )
        self.shift = nn.Parameter(torch.randn(1, 4, 6, 6))
        self.gain = nn.Buffer(torch.randn(1, 4, 6, 6))

    def forward(self, x):
        return self.layers(x + self.shift) * self.gain


cases.add(
    "strides/channels-last-weights",
    Net(WithImageWeights, then=lambda model: model.to(memory_format=torch.channels_last)),
    Random(2, 4, 6, 6),
)
