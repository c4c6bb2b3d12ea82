"""`refit`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import refcompiler
from refcompiler import RefCompilerError
from refcompiler.storage import container

from .. import saved_model
from ..models import DEVICE, Function, assert_close_at_tf32, build, conv_net, ranged

X = torch.linspace(-2, 2, 384, device=DEVICE).view(2, 3, 8, 8)
ROWS = X.view(-1, 8)


@pytest.fixture(params=["compiled", "loaded"])
def held(request, tmp_path):
    """Leaves a module as it is, or saves and loads it."""

    def held(compiled):
        if request.param == "loaded":
            refcompiler.save(compiled, tmp_path / "held")
            return refcompiler.load(tmp_path / "held")
        return compiled

    return held


def build_program(program, *inputs, **options):
    return refcompiler.compile(program, inputs=inputs, min_block_size=1, **options)


def after_linear(function):
    return nn.Sequential(nn.Linear(8, 2), Function(function)).to(DEVICE)


def retrained(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().mul_(-0.75)
    return model


def refit(compiled, source):
    """Refit, and check that all that the module says of itself is unchanged."""
    before = refcompiler.explain(compiled), compiled.settings
    refcompiler.refit(compiled, source)
    assert (refcompiler.explain(compiled), compiled.settings) == before


@pytest.mark.parametrize("exported", [False, True])
def test_folded_weights_are_replaced_in_place(exported):
    compiled, new, heard = build(conv_net().to(DEVICE), X), conv_net().to(DEVICE), []
    compiled.register_forward_hook(lambda *_: heard.append(1))
    for _ in range(3):  # so that a CUDA graph holds the old engine
        before = compiled(X)
    given = export(new, (X,)) if exported else new
    assert refcompiler.refit(compiled, given) is compiled
    for _ in range(3):
        assert_close_at_tf32(compiled(X), new(X))
    assert not torch.allclose(before, new(X), atol=0.1)
    assert len(heard) == 6


def test_a_loaded_module_is_refitted_and_saved_again(tmp_path):
    refcompiler.save(
        saved_model.compile_model(DEVICE, torch_executed_ops=["aten.relu"]), tmp_path / "a"
    )
    loaded, new = refcompiler.load(tmp_path / "a"), saved_model.Model().to(DEVICE)
    segments = loaded.summary.segments
    for tensor in new.state_dict().values():
        tensor.mul_(-0.5).add_(0.25)
    refcompiler.save(refcompiler.refit(loaded, new), tmp_path / "b")
    assert loaded.summary.segments == segments
    saved_model.assert_runs_like(refcompiler.load(tmp_path / "b"), new, DEVICE)


def test_what_calibration_kept_in_float32_stays_there():
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE)

    compiled, new = build(make(), X * 1e5, enable_autocast=True), make()
    before = [(row.name, row.dtype) for row in compiled.precisions.rows]
    assert {dtype for _, dtype in before} == {torch.float16, torch.float32}
    refcompiler.refit(compiled, new)
    assert [(row.name, row.dtype) for row in compiled.precisions.rows] == before
    assert_close_at_tf32(compiled(X * 1e5).float(), new(X * 1e5))


def test_ranges_are_kept():
    compiled, new = build(nn.Linear(8, 2).to(DEVICE), ranged(1, 2, 4, 8)), nn.Linear(8, 2)
    refcompiler.refit(compiled, new)
    for x in (X[0, 0, :1], X[0, 0, :4]):
        assert_close_at_tf32(compiled(x).cpu(), new(x.cpu()))
    with pytest.raises(RefCompilerError, match="outside the compiled range 1 to 4"):
        compiled(X[0, 0])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(8, 3), r"lacks float32\[2, 8\].* and adds float32\[3, 8\]"),
        (lambda: nn.Linear(7, 2), "could not capture"),
        (lambda: list(nn.Linear(8, 2).parameters()), "expected an nn.Module"),
        (lambda: after_linear(torch.relu), "has aten.relu.default where that had output"),
        (lambda: after_linear(lambda y: {"y": y}), "outputs nested and ordered as"),
    ],
)
def test_another_architecture_is_refused_and_nothing_changes(other, message):
    model = nn.Linear(8, 2).to(DEVICE)
    compiled = build(model, X)
    with pytest.raises(RefCompilerError, match=message):
        refcompiler.refit(compiled, other())
    assert_close_at_tf32(compiled(X), model(X))


def test_other_arguments_to_an_op_are_refused():
    compiled = build(after_linear(lambda y: y * 2), X)
    with pytest.raises(RefCompilerError, match=r"other arguments to aten\.mul"):
        refcompiler.refit(compiled, after_linear(lambda y: y * 3))


def test_a_file_without_a_blueprint_is_refitted(tmp_path):
    warnings.filterwarnings("ignore", ".*builds them again")
    (tmp_path / "old").write_bytes(saved_model.stored(1))
    assert "blueprint" not in container.read(tmp_path / "old", "refcompiler module")[0]
    loaded, new = refcompiler.load(tmp_path / "old"), retrained(saved_model.Model().to(DEVICE))
    precisions = loaded.precisions
    saved_model.assert_runs_like(refcompiler.refit(loaded, new), new, DEVICE)
    assert loaded.precisions == precisions


def normed():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).eval().to(DEVICE)


def test_float32_nodes_stay_whichever_way_the_model_is_exported(held):
    model, x = normed(), ROWS * 1e5
    compiled = held(
        build_program(export(model, (x,)).run_decompositions(), x, enable_autocast=True)
    )
    for kind in (lambda m: m, lambda m: export(m, (x,), strict=True)):
        refit(compiled, kind(model := retrained(model)))
        torch.testing.assert_close(compiled(x).float(), model(x), atol=2e-2, rtol=2e-2)


def test_an_op_that_was_split_keeps_each_parts_precision(held):
    def function(x):
        y = x + 1
        y[:1].sigmoid_()  # the sigmoid sees small values, and the write large ones
        return y

    x = ROWS.clone()
    x[1:] *= 1e5
    compiled = held(build(function, x, enable_autocast=True))
    before = compiled(x)
    refit(compiled, Function(function))
    assert torch.equal(compiled(x), before)


def test_weights_that_need_another_precision_are_refused():
    model = nn.Linear(8, 2).to(DEVICE)
    compiled = build(model, X, enable_autocast=True)
    before = compiled(X)
    model.weight.detach().mul_(1e6)
    with pytest.raises(RefCompilerError, match=r"precision, but .* lacks linear .* in float16"):
        refcompiler.refit(compiled, model)
    assert torch.equal(compiled(X), before)


def up_to(model, most, rows=4):
    return export(model, (ROWS[:rows],), dynamic_shapes=({0: Dim("rows", max=most)},))


def test_a_wider_program_keeps_the_range_and_a_narrower_one_is_refused(held):
    model = nn.Linear(8, 2).to(DEVICE)
    compiled, new = held(build(model, ranged(1, 4, 16, 8))), retrained(model)
    for source in (up_to(new, 6), up_to(new, 6).module()):
        with pytest.raises(RefCompilerError, match=r"16.* 6\b"):
            refcompiler.refit(compiled, source)
    assert_close_at_tf32(compiled(ROWS[:16]), model(ROWS[:16]))
    refit(compiled, up_to(new, 40))
    assert_close_at_tf32(compiled(ROWS[:16]), new(ROWS[:16]))
    with pytest.raises(RefCompilerError, match="outside the compiled range 1 to 16"):
        compiled(ROWS[:17])


def test_ops_that_only_one_way_of_exporting_records_do_not_count():
    model = after_linear(
        lambda y: y[:, None].contiguous()[torch.arange(y.shape[0], device=DEVICE) % 2 > 0]
    )
    compiled = build(model, ranged(1, 4, 8, 8), enable_autocast=True)
    refcompiler.refit(compiled, up_to(new := retrained(model), 8))
    torch.testing.assert_close(compiled(ROWS[:8]).float(), new(ROWS[:8]), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("size", [1, 7])
def test_a_new_condition_on_sizes_is_refused(size):
    compiled = build(after_linear(torch.neg), ranged(1, 4, 16, 8))
    odd = after_linear(lambda y: y.neg() if y.shape[0] != size else y)
    with pytest.raises(RefCompilerError, match=rf"every shape that was compiled, but .* {size}$"):
        refcompiler.refit(compiled, odd)


class Pair(nn.Linear):
    def forward(self, x, y):
        return super().forward(x), super().forward(y)


@pytest.mark.parametrize("factor", [1, 2])
def test_ties_between_sizes_stay(held, factor):
    model, rows = Pair(8, 2).to(DEVICE), Dim("rows", max=8)
    examples = ROWS[:3].clone(), ROWS[: 3 * factor].clone()
    tied = {0: rows}, {0: rows if factor == 1 else factor * rows}
    compiled = held(build_program(export(model, examples, dynamic_shapes=tied), *examples))
    for kind in (lambda m: export(m, examples, dynamic_shapes=tied), lambda m: m):
        refit(compiled, kind(model := retrained(model)))
        for x, y in ((ROWS[:size], ROWS[-size * factor :]) for size in (1, 8)):
            assert_close_at_tf32(held(compiled)(x, y), model(x, y))
        with pytest.raises(RefCompilerError, match="'y' is 6, but must be"):
            compiled(ROWS[:2], ROWS[:6])


def test_a_program_may_neither_tie_sizes_nor_free_them():
    model, rows, examples = Pair(8, 2).to(DEVICE), Dim("rows", max=8), (ROWS[:3], ROWS[3:6])
    program = export(model, examples, dynamic_shapes=({0: rows}, {0: rows}))
    for inputs in ([ranged(1, 3, 8, 8)] * 2, examples):
        with pytest.raises(RefCompilerError, match="fixed, free or tied to other sizes as it was"):
            refcompiler.refit(build(model, *inputs), program)


@pytest.mark.parametrize("channels_last", ["input", "compiled weights", "new weights"])
def test_layouts_stay(held, channels_last):
    def laid_out(thing, name):
        return thing.to(memory_format=torch.channels_last) if name == channels_last else thing

    model, x = conv_net().to(DEVICE), laid_out(X, "input")
    compiled = held(build(laid_out(copy.deepcopy(model), "compiled weights"), x))
    strides = compiled(x).stride()
    # Export traces a convolution without cuDNN, and on a GPU its result is then contiguous.
    assert compiled(x).is_contiguous() == (channels_last == "new weights" or DEVICE == "cuda")
    for kind in (lambda m: m, lambda m: export(m, (X,))):
        refit(compiled, kind(model := laid_out(retrained(model), "new weights")))
        assert compiled(x).stride() == strides
        assert_close_at_tf32(compiled(x), model(x))


def test_a_dynamic_input_keeps_its_layout():
    model, x = conv_net().to(DEVICE), X.to(memory_format=torch.channels_last)
    compiled = build_program(export(model, (x,), dynamic_shapes=({0: Dim("batch", max=4)},)), x)
    strides = compiled(x).stride()
    refit(compiled, new := retrained(model))
    assert compiled(x).stride() == strides
    assert compiled(x).is_contiguous() == (DEVICE == "cuda")
    assert_close_at_tf32(compiled(x), new(x))
