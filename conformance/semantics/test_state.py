"""Models whose result depends on what shares memory with what, or on how weights are reached."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("state")
X = Random(4, 4)


class ReadsData(nn.Linear):
    def forward(self, x):
        return x @ self.weight.data + self.bias.detach()


class WritesData(nn.Linear):
    def forward(self, x):
        self.bias.data.mul_(0.5)
        return super().forward(x)


class Buffers(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.first, self.second = nn.Buffer(torch.randn(4, 4)), nn.Buffer(torch.randn(4, 4))

    def forward(self, x):
        return self.step(self, x)


def returns_old_value(module, x):
    old, module.first = module.first, module.first + x
    return old, old * 2


def swaps(module, x):
    module.first, module.second = module.second + x, module.first
    return module.first - 2 * module.second


def accumulates(module, x):
    module.first = module.first * 0.5 + x
    return module.first * 2


def assigns_data(module, x):
    old = module.first.data
    module.first.data = old + x
    return old * 2 + module.first


class PlainAttribute(nn.Module):
    """Its state is a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.total = torch.randn(4, 4)

    def _apply(self, convert, *args, **kwargs):
        self.total = convert(self.total)
        return self

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


class BufferViewsAnother(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.row = nn.Buffer(torch.randn(2, 4)), nn.Buffer(torch.empty(4))

    def _apply(self, *args, **kwargs):
        """Moving or casting a module copies each buffer alone, so the view is taken afterwards."""
        super()._apply(*args, **kwargs)
        self.row = self.whole[0]
        return self

    def forward(self, x):
        self.row.add_(x[0])
        return self.whole * 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.norm, self.head.weight = nn.BatchNorm1d(4), self.embedding.weight

    def forward(self, x):
        return self.norm(self.head(x)) + self.embedding(x.argmax(1))


cases.add("reads-data", Net(lambda: ReadsData(4, 4)), X)
cases.add("writes-data", Net(lambda: WritesData(4, 4)), X, breaks_graph=True, may_fall_back=True)
cases.add("returns-old-buffer", Net(lambda: Buffers(returns_old_value)), X, may_fall_back=True)
cases.add("swaps-buffers", Net(lambda: Buffers(swaps)), X, may_fall_back=True)
cases.add("buffer-views-another", Net(BufferViewsAnother), X, may_fall_back=True)
cases.add(
    "reassigns-in-a-submodule",
    Net(lambda: nn.Sequential(Buffers(accumulates))),
    X,
    may_fall_back=True,
)
cases.add("reassigns-an-attribute", Net(PlainAttribute), X, may_fall_back=True)
# AOTAutograd itself fails the two cases of the full tier, and so would every backend built on it.
cases.add("assigns-data", Net(lambda: Buffers(assigns_data)), X, may_fall_back=True, tier="full")
cases.add("tied-weights", Net(Tied), X)


def after_contiguous(x):
    return x + x.contiguous().relu_()


cases.add("write-after-contiguous", after_contiguous, X, more=[(Random(4, 4, then=torch.t),)])
cases.add(
    "write-after-dropout",
    lambda x: (y := x * 2) + F.dropout(y, 0.5, False).relu_(),
    X,
    tier="full",
    requirement="3.1",
)
cases.add("reshapes-an-input", lambda x: x.t_() * 2, Random(3, 4), may_fall_back=True)
