"""Measured placement: what it hands to PyTorch, and which candidate it keeps."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.testing import zoo
from refcompiler.tuning import accuracy, placement

from ..models import DEVICE, assert_close_at_tf32, build, needs_gpu, ranged

SMALL = {"width": 32, "heads": 2, "depth": 2}
BOTH, ATTENTION, LINEAR = (
    f"{families} in PyTorch"
    for families in ("attention and linear layers", "attention", "linear layers")
)
ATTEND, PRODUCT = "aten.scaled_dot_product_attention.default", "aten.linear.default"


def fallbacks(module):
    return [op for op, _, _ in module.summary.fallbacks]


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the GPU's times: `clock[name]` is a placement's, and 1 ms if not given."""
    times = {}

    def name_of(module):
        placed = ATTEND in fallbacks(module), PRODUCT in fallbacks(module)
        return {(1, 1): BOTH, (1, 0): ATTENTION, (0, 1): LINEAR, (0, 0): "default"}[placed]

    monkeypatch.setattr(placement, "_why_not_measurable", lambda module: None)
    monkeypatch.setattr(
        placement, "time_calls", lambda modules, _: [times.get(name_of(x), 1e-3) for x in modules]
    )
    return times


def bert():
    tokens = torch.randint(1, 50, (3, 16), device=DEVICE)
    tokens[1, 9:] = tokens[2] = 0  # a padded row, and one that is all padding
    return zoo.Bert(50, 16, **SMALL).eval().to(DEVICE), tokens


def vit():
    return zoo.ViT(32, 8, **SMALL).eval().to(DEVICE), torch.randn(3, 3, 32, 32, device=DEVICE)


class Shared(nn.Module):
    """Its keys are also returned, so their product cannot be merged into another's memory."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        keys = self.k(x)
        parts = (y.unflatten(-1, (2, 8)).transpose(1, 2) for y in (self.q(x), keys, self.v(x)))
        return F.scaled_dot_product_attention(*parts, is_causal=True).tanh(), keys


def shared():
    return Shared().to(DEVICE), torch.randn(3, 8, 16, device=DEVICE)


@pytest.mark.parametrize("winner", [BOTH, ATTENTION, LINEAR])
@pytest.mark.parametrize("make", [bert, vit, shared])
def test_the_fastest_is_kept_and_agrees_with_eager(clock, make, winner):
    clock[winner], (model, x) = 5e-4, make()
    compiled = build(model, x, placement="measured", min_block_size=5)
    for _ in range(3):
        assert_close_at_tf32(compiled(x), model(x))
    assert f"  {winner}: 0.500 ms (kept)" in refcompiler.explain(compiled).splitlines()
    assert {why for _, _, why in compiled.summary.fallbacks} == {"measured faster there"}
    assert (ATTEND in fallbacks(compiled)) == (winner != LINEAR)
    assert (PRODUCT in fallbacks(compiled)) == (winner != ATTENTION)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("make", [bert, vit])
def test_with_a_dynamic_batch(clock, make, fast):
    clock[BOTH], (model, x) = 5e-4, make()
    sizes = ranged(1, 2, 4, *x.shape[1:], dtype=x.dtype)
    compiled = build(model, sizes, placement="measured", use_fast_partitioner=fast)
    assert ATTEND in fallbacks(compiled)
    for batch in (x, x[:1]):
        assert_close_at_tf32(compiled(batch), model(batch))


@pytest.mark.parametrize(("make", "copies"), [(bert, 0), (vit, 2)])
def test_the_projections_are_one_product_that_attention_reads_in_place(clock, make, copies):
    clock[BOTH], (model, x) = 5e-4, make()
    compiled = build(model, x, placement="measured", use_cuda_graphs=False)
    assert fallbacks(compiled).count(PRODUCT) == 2 * 4 + 1
    seen = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    for name, child in compiled.named_children():
        if name not in compiled.summary.segments:
            child.forward = lambda *args, run=child.forward: listened(run, args)

    def listened(run, args):
        with Listening():
            return run(*args)

    compiled(x)
    assert seen.count("aten.addmm.default") == 2 * 4 + 1
    assert "aten.where.self" not in seen
    # As in eager, MultiheadAttention may have to reorder each layer's result.
    assert seen.count("aten.clone.default") <= copies


def test_a_gain_within_the_noise_leaves_the_default(clock):
    clock[BOTH], (model, x) = 0.99e-3, shared()
    compiled = build(model, x, placement="measured")
    assert fallbacks(compiled) == []
    assert "  default: 1.000 ms (kept)" in compiled.summary.notes


def test_a_candidate_that_fails_is_listed_and_passed_over(clock, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(placement, "time_calls", out_of_memory)
    model, x = shared()
    compiled = build(model, x, placement="measured")
    assert f"  {BOTH}: failed with OutOfMemoryError: no room" in compiled.summary.notes
    assert_close_at_tf32(compiled(x), model(x))


@pytest.mark.parametrize("error", [0, math.inf])
def test_a_candidate_must_keep_the_error_budget(clock, monkeypatch, error):
    clock[BOTH], (model, x) = 5e-4, shared()
    errors = lambda draft, module, data: error if fallbacks(module) else 0  # noqa: E731
    monkeypatch.setattr(accuracy, "worst_error", errors)
    report = refcompiler.explain(build(model, x, placement="measured", autocast_tolerance=0.1))
    assert (f"{BOTH}: over the error budget" in report) == bool(error)
    assert "budget 0.1 met" in report


def test_through_torch_compile(clock):
    clock[BOTH], (model, x) = 5e-4, bert()
    compiled = refcompiler.compile(model, "torch_compile", placement="measured")
    assert_close_at_tf32(compiled(x), model(x))
    assert f"{BOTH}: 0.500 ms (kept)" in refcompiler.explain(compiled)


def test_the_simulator_is_not_timed():
    with pytest.warns(RefCompilerWarning, match="the simulator's times say nothing"):
        compiled = build(nn.Linear(4, 4), torch.ones(2, 4), placement="measured")
    assert fallbacks(compiled) == []


def test_it_conflicts_with_full_compilation():
    with pytest.raises(RefCompilerError, match="require_full_compilation forbids"):
        build(torch.neg, torch.ones(2), placement="measured", require_full_compilation=True)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_that_is_all_padding_stays_finite_in_pytorchs_kernel(clock, dtype):
    clock[BOTH] = 5e-4
    model, x = zoo.Bert(50, 16, 128, 2, 2).eval().cuda(), bert()[1]
    expected = model.double()(x)[0]
    actual = build(model.to(dtype), x, placement="measured")(x)[0]
    assert (actual - expected).norm() / expected.norm() < 4 * torch.finfo(dtype).eps


@needs_gpu
def test_timing_leaves_inputs_and_buffers_alone():
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2)).relu() + self.calls.add_(1)

    model, x = Counting(64, 64).cuda(), torch.ones(8, 64, device="cuda")
    model.register_buffer("calls", torch.zeros((), device="cuda"))
    compiled = build(model, x, placement="measured")
    assert sum(line.count(" ms") for line in compiled.summary.notes) == 2
    assert x.eq(1).all()
    assert_close_at_tf32(compiled(x.clone()), model(x))
