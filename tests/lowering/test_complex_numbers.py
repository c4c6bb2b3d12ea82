"""Complex arithmetic runs in TensorRT as pairs of reals, or whole in PyTorch with a reason."""

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler.torch_compile.backend import graphs_run_by
from tests.models import DEVICE, assert_close_at_tf32, build, ranged, reloaded


def draw(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def assert_one_engine(compiled):
    [graph] = graphs_run_by(compiled)
    assert (len(graph.summary.segments), graph.summary.fallbacks) == (1, [])


def writes_in_place(z, w, x):
    y = z * 2
    y[1:] *= w[1:]
    y.real.add_(x)
    return y


PROGRAMS = {
    "products": lambda z, w, x: (z * w, z * z, z * x, x[0] * w[:, :1], z * (x > 0), z / x),
    "scalars": lambda z, w, x: (z * 0.3, 2 * z, z * (1 - 2j), 1j * x, z / 4, z + 1, 2j - z, x + 1j),
    "sums": lambda z, w, x: (z + w, z - w[0], z[0] + x, x - z, torch.sub(z, w, alpha=2j), -z),
    "conjugates": lambda z, w, x: (z.conj() * w, z.conj_physical(), (z * w).conj().imag + 1),
    "made": lambda z, w, x: (torch.polar(x, x[0]), torch.complex(x[0], x), (1j * x).exp(), z.exp()),
    "parts": lambda z, w, x: (z.real * w.imag, torch.view_as_real(z * w).flatten(1), z.abs()),
    "views": lambda z, w, x: z.view(2, 2, 6).permute(2, 0, 1)[1:, None, -1].flatten(1) * w[0, :2],
    "joined": lambda z, w, x: torch.cat([*z.split([2, 4], -1)[::-1], torch.stack(w.unbind())], -1),
    "indexed": lambda z, w, x: (z[x.argmax(0) % 4] * 2, torch.where(x > 0, z, w), z.sum(1)),
    "casts": lambda z, w, x: (x.to(z.dtype) * w.to(x.device), x.half().type_as(z) + w),
    "transposed": lambda z, w, x: (z.T * w.T, torch.view_as_real(z.T * 2)),
    "written": writes_in_place,
}


@pytest.mark.parametrize("ir", ["dynamo", pytest.param("torch_compile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_one_engine(name, ir):
    args = draw(4, 6), draw(4, 6), draw(4, 6, dtype=torch.float32)
    compiled = build(PROGRAMS[name], *args, ir=ir)
    actual, expected = compiled(*args), PROGRAMS[name](*args)
    torch.testing.assert_close(actual, expected, check_stride=name == "transposed")
    assert_one_engine(compiled)


class Rotary(nn.Module):
    """Rotates queries and keys with a table that it holds, computes, or looks up by position."""

    def __init__(self, style):
        super().__init__()
        self.style, self.project = style, nn.Linear(12, 24)
        self.register_buffer("rates", torch.rand(3))
        self.register_buffer("turns", torch.exp(1j * torch.arange(20.0).outer(self.rates)))

    def forward(self, x):
        places = torch.arange(x.shape[0], device=x.device)
        if self.style == "computed":
            angles = places.float().outer(self.rates.float())
            turns = torch.polar(torch.ones_like(angles), angles) * 0.9
        else:
            turns = self.turns[: x.shape[0]] if self.style == "sliced" else self.turns[places + 2]
        rotated = []
        for part in self.project(x).chunk(2, -1):
            pairs = torch.view_as_complex(part.float().reshape(x.shape[0], 2, -1, 2))
            turned = pairs * turns.view(pairs.shape[0], 1, pairs.shape[-1])
            rotated.append(torch.view_as_real(turned).flatten(1).type_as(x))
        return (rotated[0] * 0.3 @ rotated[1].T).softmax(-1) @ x


@pytest.mark.parametrize("style", ["sliced", "indexed", "computed"])
def test_rotary_embedding_is_saved_and_refitted_at_any_length(style, tmp_path):
    model, other = Rotary(style).to(DEVICE).eval(), Rotary(style).to(DEVICE).eval()
    compiled = build(model, ranged(1, 5, 16, 12))
    loaded = reloaded(compiled, tmp_path)
    assert_one_engine(loaded)
    for module, eager in ((loaded, model), (refcompiler.refit(compiled, other), other)):
        for length in (1, 5, 16):
            x = torch.randn(length, 12, device=DEVICE)
            assert_close_at_tf32(module(x), eager(x))


def test_a_complex_input_may_be_dynamic_and_a_lazy_conjugate():
    def rotate(x, turns):
        return torch.view_as_complex(x) * turns.reshape(turns.shape[0], 1, 3)

    compiled = build(rotate, ranged(1, 4, 9, 2, 3, 2), ranged(1, 4, 9, 3, dtype=torch.complex64))
    for length in (1, 9):
        args = draw(length, 2, 3, 2, dtype=torch.float32), draw(3, length).mH
        torch.testing.assert_close(compiled(*args), rotate(*args))
    assert_one_engine(compiled)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda z: torch.fft.fft(z * 2), "aten.fft_fft"),
        (lambda z: (z * 2) / z, "aten.div"),
        (lambda z: torch.where(z * 2j), "aten.where"),
        (lambda z: (z * 2).view(torch.float32), "aten.view"),
        (lambda z: torch.cat([z * 2, z.real]), "aten.cat"),
    ],
)
def test_other_ops_keep_their_neighbours_in_pytorch(function, op):
    def both(z):
        return function(z), z + 1j

    compiled = build(both, z := draw(4, 6))
    torch.testing.assert_close(compiled(z), both(z))
    reasons = {name: reason for name, _, reason in compiled.summary.fallbacks}
    assert op in reasons["aten.mul.Tensor"]
    assert "aten.add.Tensor" not in reasons
    assert len(compiled.summary.segments) == 1


def test_complex128_needs_truncate_double():
    z = draw(4, 6, dtype=torch.complex128)
    whole = build(torch.mul, z, z.clone())
    assert "truncate_double" in whole.summary.fallbacks[0][2]
    truncated = build(torch.mul, z, z.clone(), truncate_double=True)
    assert_one_engine(truncated)
    torch.testing.assert_close(truncated(z, z), z * z, rtol=1e-6, atol=1e-6)
