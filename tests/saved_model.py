"""The model of `fixtures/version-1.rcm.xz`. It has most of what the file format can hold."""

import lzma
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import refcompiler


class Scores(NamedTuple):
    best: torch.Tensor
    row: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, padding=1), nn.LayerNorm(8)
        self.linear = nn.Linear(8, 3)
        self.register_buffer("calls", torch.zeros(()))
        for number, weight in enumerate(self.parameters()):  # the same in every release of torch
            weight.data = (torch.arange(weight.numel()) * 1.7 + number).sin().view_as(weight) / 2

    def forward(self, x, extras, *, gain, mode):
        self.calls += 1
        hidden = self.norm(self.conv(x).relu()) + extras["shift"][0]
        scores = self.linear((hidden.abs() + 1).lgamma()) * gain + self.calls
        extras["total"].add_(scores.flatten(0, 1).mean(0))
        if mode == "best":
            return {"scores": Scores(scores.amax(-1), scores[0]), "all": [scores, None]}
        return scores


def stored(version):
    """What a release wrote, with no GPU. Never write one again: add a migration."""
    fixture = Path(__file__).with_name("fixtures") / f"version-{version}.rcm.xz"
    return lzma.decompress(fixture.read_bytes())


def call(batch, device):
    x = torch.arange(batch * 16.0, device=device).cos().view(batch, 2, 8)
    extras = {"shift": (x[0, 0] / 2,), "total": torch.ones(3, device=device)}
    return (x, extras), {"gain": x[:, :1, :1] + 2, "mode": "best"}


def compile_model(device, **options):
    (_, extras), keywords = call(2, device)
    x, keywords["gain"] = (
        refcompiler.Input(min_shape=(1, *rest), opt_shape=(2, *rest), max_shape=(5, *rest))
        for rest in ((2, 8), (1, 1))
    )
    options = {"min_block_size": 1, "pass_through_build_failures": True, **options}
    model = Model().eval().to(device)
    return refcompiler.compile(model, inputs=[x, extras], kwarg_inputs=keywords, **options)


def assert_runs_like(loaded, model, device):
    for batch in (2, 1, 5, 2, 2):
        (args, keywords), (given, _) = call(batch, device), call(batch, device)
        expected, actual = model(*args, **keywords), loaded(*given, **keywords)
        torch.testing.assert_close((actual, given), (expected, args), rtol=1e-2, atol=1e-2)
        assert torch.equal(actual["scores"].row, actual["all"][0][0])
        assert actual["scores"].row.data_ptr() == actual["all"][0].data_ptr()


class Decoder(nn.Module):
    """The model of `fixtures/version-2.rcm.xz`, which has two profiles and writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(8, 2))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x):
        self.cache.index_copy_(0, self.length + torch.arange(x.shape[0], device=x.device), x)
        self.length += x.shape[0]
        return self.cache * 2
