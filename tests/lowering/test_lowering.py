import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler.errors import UnsupportedError
from refcompiler.testing import lower_graph_testing

from ..models import DEVICE, Function, accelerated_ops, build, conv_net, ranged

aten = torch.ops.aten
X = torch.linspace(-2, 2, 384).view(2, 3, 8, 8)


def test_lower_graph_testing_reports_both_kinds_of_surprise():
    seen, unseen = lower_graph_testing(
        Function(F.silu),
        [X],
        expected_ops={aten.sigmoid.default, aten.cos.default},
        unexpected_ops={aten.mul.Tensor, aten.silu.default},
    )
    assert (seen, unseen) == ({aten.mul.Tensor}, {aten.cos.default})


def test_lower_graph_testing_can_be_used_again_and_again():
    for size in range(1, 12):
        found = lower_graph_testing(torch.sin, [torch.ones(size)], expected_ops={aten.sin.default})
        assert found == (set(), set())


def test_testing_partitioning_looks_only_inside_segments():
    arguments = {
        "expected_ops": {aten.add.Tensor},
        "torch_executed_ops": {aten.add.Tensor},
        "min_block_size": 1,
    }
    model = Function(lambda x: (x + 1).abs())
    assert lower_graph_testing(model, [X], **arguments)[1] == set()
    assert lower_graph_testing(model, [X], **arguments, testing_partitioning=True)[1] == {
        aten.add.Tensor
    }


def test_a_fold_that_would_overflow_float16_is_not_made():
    model = conv_net()
    model[0].weight.fill_(100)
    model[0].bias.zero_()
    model[1].running_mean.zero_()
    model[1].running_var.zero_()
    model[1].weight.fill_(4)
    x = torch.full((1, 3, 3, 3), 2.0**-10).half()
    compiled = build(model.half(), x)
    assert "aten._native_batch_norm_legit_no_training.default" in accelerated_ops(compiled)
    torch.testing.assert_close(compiled(x), model(x), rtol=2e-3, atol=0)


def test_a_large_fill_is_computed_and_a_small_one_folded():
    def ops(side):
        x = torch.ones(side, 1)
        return accelerated_ops(build(lambda x: (x + torch.full((side, side), 2.0)).sum(), x))

    assert "aten.full.default" not in ops(4)
    assert "aten.full.default" in ops(2048)


def test_random_ops_are_not_folded_dropped_or_reordered():
    def model(x):
        first, _unused = torch.rand(4), torch.rand(4)
        return torch.randn_like(x * 2) - first + torch.rand(4)

    x = torch.ones(4)
    for fast in (True, False):
        compiled = build(model, x, use_fast_partitioner=fast)
        for seed in (1, 2):
            assert torch.equal(*[(torch.manual_seed(seed), f(x))[1] for f in (compiled, model)])


def test_an_op_whose_parts_cannot_all_run_in_tensorrt_stays_whole():
    compiled = build(lambda x: F.silu(x.double()).float() + 1, X)
    assert "aten.silu.default" in [op for op, _, _ in compiled.summary.fallbacks]


def test_a_decomposition_may_not_narrow_the_shapes():
    def model(x):
        return F.adaptive_avg_pool2d(x.permute(2, 0, 1), (2, 2)) + 1

    compiled = build(model, ranged(3, 4, 9, 4, 2), device="cpu")
    for height in (3, 4, 9):
        x = torch.randn(height, 4, 2)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_multilabel_loss_stops_at_the_first_negative_label(reduction):
    def model(x, target):
        return F.multilabel_margin_loss(x, target, reduction=reduction)

    x, target = torch.randn(3, 3), torch.tensor([[2, 0, -1], [1, -1, 0], [-1, 0, 1]])
    compiled = build(model, x, target, require_full_compilation=True)
    torch.testing.assert_close(compiled(x, target), model(x, target))


def test_experimental_decompositions_reach_further():
    def model(x):
        return torch.ops.aten.lift(-x)

    assert accelerated_ops(build(model, X)) == ["aten.neg.default"]
    compiled = build(model, X, enable_experimental_decompositions=True)
    assert compiled.summary.fallbacks == []
    assert torch.equal(compiled(X), model(X))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 1


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_mutated_buffer_belongs_to_the_compiled_module(decomposed):
    model, x = Accumulator(), torch.ones(2)
    program = torch.export.export(model, (x,))
    compiled = refcompiler.compile(
        program.run_decompositions() if decomposed else program, min_block_size=1
    )
    assert [compiled(x)[0].item() for _ in range(3)] == [1, 2, 3]
    assert model.total.tolist() == [0, 0]


@torch.library.custom_op("refcompiler_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_a_custom_op_that_writes_to_its_argument():
    def model(x):
        y = x + 1
        before = y.sum()
        double_(y[0])
        return y - before

    torch.testing.assert_close(build(model, X)(X), model(X))


def test_idle_dropout_returns_its_input_as_eager_does():
    """PyTorch does not promise it, and AOTAutograd copies, so this is no conformance case."""
    compiled = build(lambda x: (F.dropout(x, training=False), -x), X)
    assert compiled(X)[0].data_ptr() == X.data_ptr()


def with_gaps(x):
    y = x.new_empty_strided((4, 3), (1, 5))
    y[:] = x * 2
    return y


def written_with_gaps(x):
    y = torch.empty_strided((4, 3), (8, 1), device=x.device).copy_(x)
    y.as_strided((2, 2), (8, 1), 1).add_(1)
    return y * 2


@pytest.mark.parametrize(
    "function", [lambda x: with_gaps(x).as_strided((3, 2), (1, 5)) + 1, written_with_gaps]
)
def test_as_strided_sees_the_gaps_in_a_computed_tensor(function):
    x = torch.arange(12.0, device=DEVICE).view(4, 3)
    assert torch.equal(build(function, x)(x), function(x))


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.reshape(-1), lambda y: y.contiguous()])
def test_a_write_to_the_second_half_holds_at_every_size(view):
    def function(x):
        y = x * 2
        view(y[y.shape[0] // 2 :]).clamp_(min=0).add_(1)
        return y

    compiled = build(function, ranged(3, 4, 9, 3))
    for size in (3, 4, 9):
        x = torch.randn(size, 3, device=DEVICE)
        assert torch.equal(compiled(x), function(x))


@pytest.mark.parametrize("factor", [1.2, 2.2])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("nearest", (3, 4)), ("linear", (3,)), ("bilinear", (3, 4)), ("trilinear", (1, 3, 4))],
)
def test_a_scale_factor_that_keeps_or_doubles_a_size_gives_eagers_pixels(mode, sizes, factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = torch.randn(1, 2, *sizes, device=DEVICE)
    torch.testing.assert_close(build(function, x)(x), function(x))


@pytest.mark.parametrize("convolves", [False, True])
def test_a_batch_norms_weight_may_have_any_rank(convolves):
    x, weight = X.to(DEVICE), torch.tensor([1.0, 2, 3], device=DEVICE).view(3, 1, 1, 1)
    kernel = torch.eye(3, device=DEVICE).view(3, 3, 1, 1)

    def function(x):
        y = F.conv2d(x, kernel) if convolves else x
        return F.batch_norm(y, weight.flatten(), weight.flatten(), weight)

    expected = F.batch_norm(x, *[weight.flatten()] * 3)
    torch.testing.assert_close(build(function, x, disable_tf32=True)(x), expected)


def test_resizing_a_view_in_place_is_refused():
    with pytest.raises(UnsupportedError, match="resizes a view in place"):
        build(lambda x: (x * 2).view(-1, 1).resize_(2) + 1, X.to(DEVICE))
