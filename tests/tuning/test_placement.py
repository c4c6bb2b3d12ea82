"""Measured placement: what it hands to PyTorch, and which candidate it keeps."""

import math
import re
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.conversion import translate
from refcompiler.testing import zoo
from refcompiler.tuning import accuracy, op_times, placement, timing

from ..models import DEVICE, assert_close_at_tf32, build, needs_gpu, ranged

SMALL = {"width": 32, "heads": 2, "depth": 2}
BOTH, ATTENTION, LINEAR = "attention|linear", "attention", "linear"
ATTEND, PRODUCT = "aten.scaled_dot_product_attention.default", "aten.linear.default"
KEPT = "  as a whole: 1.000 ms and 0.500 ms, so the moves are kept"


def fallbacks(module):
    return [op for op, _, _ in module.summary.fallbacks]


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the GPU. The groups that match `faster` win in PyTorch, and take `whole`."""
    clock = types.SimpleNamespace(faster=BOTH, whole=5e-4, timed=[])

    def layer_times(module, inputs):
        sources = [x.bindings.places for x in module.children() if hasattr(x, "bindings")]
        return [(f"[{name}/0]{translate.PRODUCT}", 1e-4) for each in sources for name in each]

    def time_alone(nodes, sizes, gelu):
        clock.timed.append(nodes)
        label = f"{nodes[0].target} {list(nodes[0].args[1].meta['val'].shape)}"
        return (1e-6, 0) if re.search(clock.faster, label) else (1, 0)

    monkeypatch.setattr(placement, "_why_not_measurable", lambda module: None)
    monkeypatch.setattr(placement, "time_calls", lambda *_: [1e-3, clock.whole])
    monkeypatch.setattr(timing, "while_quiet", lambda measure, _: measure())
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(op_times, "_layer_times", layer_times)
    monkeypatch.setattr(op_times, "_time_alone", time_alone)
    monkeypatch.setattr(op_times, "cache", {})
    return clock


def bert():
    tokens = torch.randint(1, 50, (3, 16), device=DEVICE)
    tokens[1, 9:] = tokens[2] = 0  # a padded row, and one that is all padding
    return zoo.Bert(50, 16, **SMALL).eval().to(DEVICE), tokens


def vit():
    return zoo.ViT(32, 8, **SMALL).eval().to(DEVICE), torch.randn(3, 3, 32, 32, device=DEVICE)


class Shared(nn.Module):
    """Its keys are also returned, and must not be a view of the merged product."""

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
    clock.faster, (model, x) = winner, make()
    compiled = build(model, x, placement="measured", min_block_size=5)
    for _ in range(3):
        assert_close_at_tf32(compiled(x), model(x))
    assert KEPT in refcompiler.explain(compiled).splitlines()
    assert {why for _, _, why in compiled.summary.fallbacks} == {"measured faster there"}
    assert (ATTEND in fallbacks(compiled)) == (winner != LINEAR)
    assert (PRODUCT in fallbacks(compiled)) == (winner != ATTENTION)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("make", [bert, vit])
def test_with_a_dynamic_batch(clock, make, fast):
    model, x = make()
    sizes = ranged(1, 2, 4, *x.shape[1:], dtype=x.dtype)
    compiled = build(model, sizes, placement="measured", use_fast_partitioner=fast)
    assert ATTEND in fallbacks(compiled)
    for batch in (x, x[:1]):
        assert_close_at_tf32(compiled(batch), model(batch))


@pytest.mark.parametrize(("make", "copies"), [(bert, 0), (vit, 2)])
def test_the_projections_are_one_product_that_attention_reads_in_place(clock, make, copies):
    model, x = make()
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
    clock.whole, (model, x) = 0.995e-3, shared()
    compiled = build(model, x, placement="measured")
    assert fallbacks(compiled) == []
    assert compiled.summary.notes[-1].endswith("so the default is kept")


def test_a_candidate_that_fails_is_listed_and_passed_over(clock, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(placement, "time_calls", out_of_memory)
    model, x = shared()
    compiled = build(model, x, placement="measured")
    assert "  failed with OutOfMemoryError: no room" in compiled.summary.notes
    assert_close_at_tf32(compiled(x), model(x))


@pytest.mark.parametrize("error", [0, math.inf])
def test_a_candidate_must_keep_the_error_budget(clock, monkeypatch, error):
    model, x = shared()
    errors = lambda draft, module, data: error if fallbacks(module) else 0  # noqa: E731
    monkeypatch.setattr(accuracy, "worst_error", errors)
    report = refcompiler.explain(build(model, x, placement="measured", autocast_tolerance=0.1))
    assert ("as a whole: over the error budget" in report) == bool(error)
    assert "budget 0.1 met" in report


def test_through_torch_compile(clock):
    model, x = bert()
    compiled = refcompiler.compile(model, "torch_compile", placement="measured")
    assert_close_at_tf32(compiled(x), model(x))
    assert KEPT in refcompiler.explain(compiled)


def mlp(approximate="none"):
    layers = [nn.Linear(16, 64), nn.GELU(approximate), nn.Linear(64, 16)]
    layers[0].weight.data *= 4
    return nn.Sequential(*layers, *layers).to(DEVICE), torch.randn(2, 3, 16, device=DEVICE)


def test_each_group_is_placed_by_itself_and_timed_once(clock, tmp_path):
    clock.faster, (model, x) = r"\[16, 64\]", mlp()
    compiled = build(model, x, placement="measured")
    assert fallbacks(compiled) == [PRODUCT] * 2
    assert [line for line in compiled.summary.notes if "(moved)" in line] == [
        "  2 x linear [2, 3, 64] [16, 64]: 200 us and 2 us (moved)"
    ]
    build(model, x, placement="measured")
    assert list(map(len, clock.timed)) == [2, 2]
    refcompiler.save(compiled, tmp_path / "mlp")
    loaded = refcompiler.refit(refcompiler.load(tmp_path / "mlp"), model := mlp()[0])
    assert fallbacks(loaded) == [PRODUCT] * 2
    assert_close_at_tf32(loaded(x), model(x))


@pytest.mark.parametrize(("passes", "is_drawn"), [(1e-6, False), (2e-5, True)])
def test_attention_follows_its_projections_if_staying_would_cost_more(
    clock, monkeypatch, passes, is_drawn
):
    def time_alone(nodes, *_):
        return (1.2e-4, passes) if str(nodes[0].target) == ATTEND else (1e-6, 0)

    monkeypatch.setattr(op_times, "_time_alone", time_alone)
    assert (ATTEND in fallbacks(build(*shared(), placement="measured"))) == is_drawn


def test_a_layer_that_only_adds_a_bias_does_not_count_for_the_matmul(clock, monkeypatch):
    layers = [(f"[linear/1]{translate.PRODUCT}", 3e-5), ("[linear/2][gelu/3]", 6e-5)]
    layers += [(f"[linear_1/4]{translate.PRODUCT}[gelu/5]", 5e-5), ("[linear_1/6]", 1e-5)]
    monkeypatch.setattr(op_times, "_layer_times", lambda *_: layers)
    monkeypatch.setattr(op_times, "_time_alone", lambda *_: (2e-5, 7e-6))
    model, x = mlp()
    notes = build(model[:3], x, placement="measured").summary.notes
    times = [line.partition(": ")[2] for line in notes[1:3]]
    assert times == ["30 us and 20 us (moved)", "60 us and 27 us (moved)"]


@pytest.mark.parametrize(
    ("form", "options", "is_fused"),
    [
        ("none", {}, False),
        ("tanh", {}, True),
        ("none", {"approximate_gelu": True}, True),
        ("none", {"autocast_tolerance": 0.1}, True),
    ],
)
def test_gelu_is_approximated_only_with_leave(clock, tmp_path, form, options, is_fused):
    model, x = mlp(form)
    compiled = build(model, x, placement="measured", **options)
    assert ("refcompiler.linear_gelu.default" in fallbacks(compiled)) == is_fused
    refcompiler.save(compiled, tmp_path / "mlp")
    loaded = refcompiler.refit(refcompiler.load(tmp_path / "mlp"), model)
    assert fallbacks(loaded) == fallbacks(compiled)
    assert (loaded(x) - model(x)).norm() < 5e-3 * model(x).norm()


def test_an_approximation_over_the_budget_is_dropped_alone(clock, monkeypatch):
    def error(draft, module, data):
        return float("refcompiler.linear_gelu.default" in fallbacks(module))

    monkeypatch.setattr(accuracy, "worst_error", error)
    compiled = build(*mlp(), placement="measured", autocast_tolerance=0.1)
    assert fallbacks(compiled).count(PRODUCT) == 4


@pytest.mark.parametrize("batch", [2, "dynamic"])
def test_a_convolution_is_passed_channels_last_both_ways(clock, batch):
    clock.faster = r"convolution.*\[8, 1, 3, 3\]"
    depthwise = nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 3, groups=8, bias=False)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), depthwise[0], nn.ReLU(), depthwise[1]).to(DEVICE)
    x = torch.randn(2, 3, 9, 11, device=DEVICE)
    compiled = build(model, x if batch == 2 else ranged(1, 2, 4, 3, 9, 11), placement="measured")
    assert fallbacks(compiled).count("aten.convolution.default") == 2
    _, *later = (x for x in compiled.children() if hasattr(x, "bindings"))
    passed = []
    for segment in later:
        segment.register_forward_pre_hook(lambda segment, args: passed.append((segment, args)))
    assert_close_at_tf32(compiled(x), model(x))
    assert compiled(x).stride() == model(x).stride()
    for segment, args in passed[:2]:
        assert args[0].shape[-1] == 8  # the channels
        assert segment.bind(args)[0].data_ptr() == args[0].data_ptr()


@pytest.mark.parametrize("faster", ["convolution", r", 1, 7, 7\]|linear", r", 1, 1\]", r", 3, 3\]"])
@pytest.mark.parametrize("make", [lambda: zoo.ConvNeXt((2, 1), 16), lambda: zoo.ResNet((1, 1), 8)])
def test_any_convolutions_of_a_network_can_move(clock, make, faster):
    clock.faster, model = faster, nn.Sequential(*list(make())[:-3]).eval().to(DEVICE)
    x = torch.randn(2, 3, 32, 48, device=DEVICE)
    got, wanted = build(model, x, placement="measured")(x), model(x)
    assert (got - wanted).norm() < 3e-3 * wanted.norm()
    assert got.stride() == build(model, x)(x).stride()


def test_a_transposed_residual_passes_between_engines_without_a_copy(clock):
    model = zoo.WhisperEncoder(8, 32, 2, 2).eval().to(DEVICE)
    compiled = build(model, x := torch.randn(1, 80, 16, device=DEVICE), placement="measured")
    copied = []

    def note(segment, args):
        copied.extend(x.shape for x in args if not x.is_contiguous())

    for name in compiled.summary.segments:
        getattr(compiled, name).register_forward_pre_hook(note)
    assert_close_at_tf32(compiled(x), model(x))
    assert not copied


def test_pytorch_writes_a_cache_in_place_at_any_positions(clock):
    def step(cache, x, positions):
        cache[:, positions] = x.sin()
        return cache.cos().sum(1)

    cache, x = torch.randn(2, 8, 4, device=DEVICE), torch.randn(2, 3, 4, device=DEVICE)
    positions, wanted = torch.tensor([5, -1, 0], device=DEVICE), cache.clone()
    compiled = build(step, cache, x, positions, placement="measured")
    assert fallbacks(compiled) == ["refcompiler.write_rows.default"]
    assert torch.equal(cache, wanted)
    for _ in range(3):
        assert_close_at_tf32(compiled(cache, x, positions), step(wanted, x, positions))
        assert_close_at_tf32(cache, wanted)
        positions += 1


def test_a_busy_gpu_is_waited_for_and_then_reported(monkeypatch):
    answers, measured = iter([True, False, True, False, False]), iter("ab")
    monkeypatch.setattr(timing, "torch", mock.MagicMock())
    monkeypatch.setattr(timing, "_PAUSE", 0)
    monkeypatch.setattr(timing, "_is_busy", lambda _: next(answers, True))
    assert timing.while_quiet(lambda: next(measured), None) == "b"
    monkeypatch.setattr(placement, "_why_not_measurable", lambda module: None)
    with pytest.warns(RefCompilerWarning, match="other work keeps the GPU busy"):
        assert fallbacks(build(*mlp(), placement="measured")) == []


@needs_gpu
def test_another_process_on_the_gpu_is_noticed():
    work = "import torch; x = torch.ones(8192, 8192).cuda(); x @ x; print(flush=True)\n"
    command = [sys.executable, "-c", work + "while True: x @ x"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert timing._is_busy(torch.device("cuda"))
        finally:
            other.kill()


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
    assert compiled.summary.notes[1].startswith("  1 x linear [8, 64] [64, 64]: ")
    assert x.eq(1).all()
    assert_close_at_tf32(compiled(x.clone()), model(x))
