"""The ops after `nonzero` or a mask run in engines, and are right at any count."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from conformance.semantics.test_control_and_complex import strongest
from refcompiler.runtime.segment import segments_of
from refcompiler.torch_compile.backend import graphs_run_by
from tests.models import DEVICE, accelerated_ops, build, ranged, reloaded


def keypoints(x):
    return strongest(None, x)


def detections(x):
    scores, labels = x[:, :2].max(1)
    boxes, kept = x[scores > 0, 2:], scores > 0
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:].exp(), boxes[:, :2] + boxes[:, 2:].exp()], 1)
    wide = corners[:, 2] - corners[:, 0] > 1
    return corners[wide].clamp(-1, 1), scores[kept][wide].sigmoid(), labels[kept][wide] + 1


def normalised(x):
    rows = x[x[:, 0] > 0]
    return (rows - rows.mean(0) * 2).softmax(0), rows[1:].sum(0) + x[0], rows @ rows.T


def sizes(x):
    rows = x[x[:, 0] > 0].sin()
    ramp = torch.arange(rows.shape[0], device=x.device)
    return rows.view(rows.shape[0], 2, 3) * rows.shape[0], ramp + 1, torch.cat([x, rows]).cos()


def squeezed(x):
    return x[(x[:, 0] > 0).nonzero().squeeze()].tanh()


def at_most_one(x):
    points = (x > 0).nonzero()[:1]
    return points[points[:, 0] > 2].cos(), x[0, :1][x[0, :1] > 0].sin()


# With ops that must be in engines.
PROGRAMS = {
    keypoints: "sort flip",
    detections: "exp clamp sigmoid",
    normalised: "mean sum matmul",
    sizes: "sin arange cos",
    squeezed: "tanh",
    at_most_one: "cos sin",
}


def with_count(count, rows=7):
    """Only the first element of `count` rows is positive."""
    x = -torch.rand(rows, 6, device=DEVICE) - 0.01
    x[torch.randperm(rows)[:count], 0] *= -1
    return x


def check(compiled, model, inputs):
    for x in inputs:
        torch.testing.assert_close(compiled(x), model(x), rtol=3e-3, atol=3e-3, equal_nan=True)


def assert_in_engines(compiled, names):
    assert set(names.split()) <= {op.split(".")[1] for op in accelerated_ops(compiled) if "." in op}


@pytest.mark.parametrize("function", PROGRAMS)
def test_any_count_at_any_batch(function, tmp_path):
    compiled = build(function, ranged(1, 7, 9, 6))
    assert_in_engines(compiled, PROGRAMS[function])
    inputs = [with_count(*sizes) for sizes in ((3, 7), (0, 7), (1, 7), (9, 9), (1, 1), (0, 1))]
    for module in (compiled, reloaded(compiled, tmp_path)):
        check(module, function, inputs)


@pytest.mark.parametrize("fast", [True, False])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_under_torch_compile(fast, function=normalised):
    compiled = build(function, ir="torch_compile", use_fast_partitioner=fast)
    check(compiled, function, map(with_count, (3, 0, 1, 7)))
    assert len(graphs_run_by(compiled)) == 1
    assert_in_engines(compiled, PROGRAMS[function])


class Experts(nn.Module):
    """Each token goes to two of four experts, which see only their own tokens."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 6)) for _ in range(4)
        )

    def forward(self, x):
        shares, chosen = (self.gate(x) / 8 + x[:, :4]).softmax(-1).topk(2)
        masks, total = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(x)
        for mask, expert in zip(masks, self.experts, strict=True):
            rank, token = torch.where(mask)
            total.index_add_(
                0, token, expert(x[None, token].reshape(-1, 6)) * shares[token, rank, None]
            )
        return total


def test_each_routed_expert_is_an_engine_that_runs_only_if_it_has_tokens(tmp_path, monkeypatch):
    model, other = Experts().to(DEVICE).eval(), Experts().to(DEVICE).eval()
    compiled = build(other, ranged(1, 5, 12, 6), min_block_size=5, use_cuda_graphs=False)
    compiled = refcompiler.refit(reloaded(compiled, tmp_path), model)
    segments = segments_of(compiled).values()
    assert (len(segments), accelerated_ops(compiled).count("aten.linear.default")) == (5, 9)
    check(compiled, model, [torch.randn(count, 6, device=DEVICE) for count in (1, 5, 12)])
    ran = []
    for segment in segments:
        monkeypatch.setattr(
            segment, "engine", lambda x, run=segment.engine: ran.append(1) or run(x)
        )
    compiled(torch.randn(1, 6, device=DEVICE))
    assert len(ran) == 3  # the router and two experts


def test_an_error_of_eager_at_a_count_of_0_is_kept():
    compiled = build(lambda x: x[x > 0].exp().max(), with_count(2))
    assert_in_engines(compiled, "max")
    with pytest.raises(RuntimeError):
        compiled(with_count(0))


def test_a_size_with_no_bound_stays_in_pytorch():
    compiled = build(lambda x: x.repeat_interleave(x.long()).sin(), torch.ones(3, device=DEVICE))
    assert "aten.sin.default" not in accelerated_ops(compiled)
