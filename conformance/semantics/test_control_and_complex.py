"""Complex arithmetic, recurrent layers, control flow, and sizes that depend on data."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random

BATCH, LENGTH = Dynamic(1, 3, 5), Dynamic(2, 7, 20)


class Layers(nn.Module):
    """Gives a function two linear layers to use."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self, x)


class Rotary(nn.Module):
    def __init__(self, has_table):
        super().__init__()
        self.project, self.has_table = nn.Linear(8, 8), has_table
        self.register_buffer("angles", torch.arange(20.0).outer(0.5 ** torch.arange(4.0)))

    def forward(self, x):
        if self.has_table:
            turns = (1j * self.angles).exp()[: x.shape[1]]
        else:
            angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.angles[1]
            turns = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(self.project(x).unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * turns * 0.5).flatten(-2)


complex_numbers = Cases("complex")
for name, has_table in (("table", True), ("polar", False)):
    model = Net(partial(Rotary, has_table))
    complex_numbers.add(f"rotary-{name}", model, Random(BATCH, LENGTH, 8), segments=1)


# Dynamo does not trace these layers by default, so they have no placement to check there.
recurrent = Cases("recurrent", one_frontend=True)
for name, layer in {
    "lstm": partial(nn.LSTM, 6, 8, 2, bidirectional=True),
    "gru": partial(nn.GRU, 6, 8, 2, batch_first=True),
    "rnn": partial(nn.RNN, 6, 8, bidirectional=True),
}.items():
    recurrent.add(f"{name}/dynamic", Net(layer), Random(Guarded(*LENGTH), Guarded(*BATCH), 6))


def early_exit(layers, x):
    quick, slow = (lambda h: layers.first(h)), (lambda h: layers.second(F.gelu(layers.first(h))))
    return torch.cond(x.mean() > 0, quick, slow, (x * 2,)).softmax(-1)


def refines(layers, x):
    def step(count, h):
        return count + 1, layers.first(h).tanh() + x

    limit = (x.mean() > 0) * 3
    return torch.while_loop(lambda count, _: count < limit, step, (limit * 0, x * 2))[1] + 1


UP, DOWN = Random(BATCH, 8, within=(0.5, 2)), Random(BATCH, 8, within=(-2, -0.5))
bodies = Cases("bodies")
for function in (early_exit, refines):
    model = Net(partial(Layers, function))
    bodies.add(function.__name__, model, UP, more=[(DOWN,)], may_fall_back=True)


def strongest(layers, x):
    points = (x > 0).nonzero()
    strength, order = x[points[:, 0], points[:, 1]].sort(descending=True)
    return points[order[:4]].flip(1) / 8, strength[:4]


def kept_rows(layers, x):
    rows = layers.first(x[x[:, 0] > 0])
    return rows.sigmoid(), rows.sum(0)


def routed(layers, x):
    total = torch.zeros_like(x)
    for expert, chosen in ((layers.first, x[:, 0] > 0), (layers.second, x[:, 0] <= 0)):
        [rows] = torch.where(chosen)
        total.index_add_(0, rows, F.silu(expert(x[rows])) * x[rows, 1, None])
    return total


def one_positive(x):
    x = -x.abs()
    x[2, 0] = 1
    return x


# The further calls find nothing, one element, and everything.
EXTREMES = [
    Random(6, 8, within=(-2, -1)),
    Random(6, 8, then=one_positive),
    Random(6, 8, within=(1, 2)),
]
counts = Cases("counts")
for function in (strongest, kept_rows, routed):
    model, more = Net(partial(Layers, function)), [(x,) for x in EXTREMES]
    counts.add(function.__name__, model, Random(6, 8), more=more, may_fall_back=True)
