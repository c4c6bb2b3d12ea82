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


def rotary(layers, x):
    rates = 0.5 ** torch.arange(4.0, device=x.device)
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
    pairs = torch.view_as_complex(layers.first(x).unflatten(-1, (4, 2)))
    turned = pairs * torch.polar(torch.ones_like(angles), angles) * (1j * rates).exp() * 0.5
    return torch.view_as_real(turned).flatten(-2)


complex_numbers = Cases("complex")
complex_numbers.add("rotary", Net(partial(Layers, rotary)), Random(BATCH, LENGTH, 8), segments=1)

recurrent = Cases("recurrent", one_frontend=True)
for name, layer in {
    "lstm": partial(nn.LSTM, 6, 8, 2, bidirectional=True),
    "gru": partial(nn.GRU, 6, 8, 2, batch_first=True),
    "rnn": partial(nn.RNN, 6, 8, bidirectional=True),
}.items():
    recurrent.add(f"{name}/dynamic", Net(layer), Random(Guarded(*LENGTH), Guarded(*BATCH), 6))


def early_exit(layers, x):
    branches = lambda h: layers.first(h), lambda h: layers.second(h).tanh()
    return torch.cond(x.mean() > 0, *branches, (x * 2,)).softmax(-1)


UP, DOWN = Random(BATCH, 8, within=(0.5, 2)), Random(BATCH, 8, within=(-2, -0.5))
bodies = Cases("bodies")
bodies.add("exit", Net(partial(Layers, early_exit)), UP, more=[(DOWN,)], may_fall_back=True)


def strongest(layers, x):
    points = (x > 0).nonzero()
    strength, order = x[points[:, 0], points[:, 1]].sort(descending=True)
    return points[order[:4]].flip(1) / 8, strength[:4], strength.sum()


def routed(layers, x):
    total = torch.zeros_like(x)
    for expert, chosen in ((layers.first, x[:, 0] > 0), (layers.second, x[:, 0] <= 0)):
        [rows] = torch.where(chosen)
        total.index_add_(0, rows, F.silu(expert(x[rows])) * x[rows, 1, None])
    return total


# The further calls find nothing, one element, and everything.
MORE = [(torch.arange(48.0).view(6, 8).flip(0, 1) / 8 - top,) for top in (6, 5.8, -1)]
counts = Cases("counts")
for function in (strongest, routed):
    model = Net(partial(Layers, function))
    counts.add(function.__name__, model, Random(6, 8), more=MORE, may_fall_back=True)
