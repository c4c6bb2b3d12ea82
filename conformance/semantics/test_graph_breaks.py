"""`torch.compile` hands a backend several graphs, and new ones as the calls change."""

import torch
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("graph-breaks")
X = Random(4, 8)
POSITIVE, NEGATIVE = Random(4, 8, within=(1, 2)), Random(4, 8, within=(-2, -1))


def add(name, model, *args, **fields):
    cases.add(name, model, *args, breaks_graph=True, **fields)


def explicit(x):
    y = x.sin() + 1
    torch._dynamo.graph_break()
    return y * x


def branch(a, b):
    x = a / (a.abs() + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def loop(x):
    while x.abs().max() < 16:
        x = x * 3
    return x + 1


@torch.compiler.disable
def opaque(x):
    return x.flip(0)


def view_after_break(x):
    """The view is legal only if the first graph returns eager's strides."""
    y = x.T + 1
    torch._dynamo.graph_break()
    return y.T.view(-1) * 2


def write_after_break(x):
    y = x + 1
    row = y[0]
    torch._dynamo.graph_break()
    row.mul_(2)
    return y.sum(0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(x)


class WritesThroughAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2, 8))

    def forward(self, x):
        row, total = self.table[1], x.sum(0)
        torch._dynamo.graph_break()
        row.add_(total)
        return self.table * 2


class ReplacesItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return x - self.total


add("explicit", explicit, X, segments=2, tier="quick")
add("branch", branch, X, POSITIVE, more=[(X, NEGATIVE), (X, POSITIVE)], tier="quick")
add(
    "branch-and-new-shapes",
    branch,
    X,
    POSITIVE,
    more=[(Random(6, 8), Random(6, 8, within=(-2, -1)))],
)
add("loop", loop, POSITIVE, more=[(Random(4, 8, within=(6, 7)),)])
add("opaque-function", lambda x: opaque(x * 2) - x, X, segments=2)
add("item", lambda x: x * x.max().item() + 1, X, may_fall_back=True)
add("mask-selects", lambda x: x[x > 0].sum() * 2, X, may_fall_back=True)
add("view-after-break", view_after_break, X)
add("write-after-break", write_after_break, X, may_fall_back=True)
add("buffer-view-after-break", Net(WritesThroughAView), X, may_fall_back=True)
add("buffer-replaced", Net(ReplacesItsBuffer), X, more=[(X,)] * 4)
add("layers-share-graphs", Net(lambda: nn.Sequential(Layer(), Layer(), Layer())), X, tier="quick")

add(
    "new-shapes",
    lambda x: x.softmax(0) * 2,
    X,
    more=[(Random(n, 8),) for n in (5, 2, 1, 70, 900, 6)],
)
add("new-ranks", lambda x: x.sum(-1) * 2, X, more=[(Random(8),), (Random(2, 3, 4),)])
add("new-dtypes", lambda x: x * 2 + 1, X, more=[(Random(4, 8, dtype=torch.int32),)])
add("new-integers", lambda x, n: x * n + 1, X, 2, more=[(X, n) for n in (3, 7, 1, 0, -4, 1000)])
add("new-slice-ends", lambda x, n: x[:, :n] + 1, X, 2, more=[(X, n) for n in (3, 7, 8, 20, -1)])
add("new-floats", lambda x, f: x * f + 1, X, 0.5, more=[(X, 1.5), (X, -0.1), (X, 0.5)])
add("new-flags", lambda x, flag: x.sin() if flag else x.cos(), X, True, more=[(X, False)])
