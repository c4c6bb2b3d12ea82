"""Every declared size that eager accepts works, or compiling says which do not."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler import Input, RefCompilerWarning
from refcompiler.errors import ExportError, InputError, OptionError
from tests.models import assert_close_at_tf32

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    """A linear layer, and then any function of its result."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function
        self.to(DEVICE).eval()

    def forward(self, x, *others):
        return self.function(self.linear(x), *others)


def rows(low, opt, high, **fields):
    return Input(min_shape=(low, 4), opt_shape=(opt, 4), max_shape=(high, 4), **fields)


def build(model, *inputs, **options):
    return refcompiler.compile(model, inputs=list(inputs), min_block_size=1, **options)


def check(compiled, model, sizes):
    for size in sizes:
        x = torch.randn(size, 4, device=DEVICE)
        assert_close_at_tf32(compiled(x), model(x))


def windows(x):
    padded = F.pad(x, (0, 0, 0, -x.shape[0] % 4))
    mixed = padded.roll(-2, 0).reshape(-1, 4, 4).softmax(1).flatten(0, 1).roll(2, 0)
    return mixed[: x.shape[0]]


def causal_unless_one(x):
    heads, everywhere = x[None, None], x.new_zeros(x.shape[0], x.shape[0])
    is_causal = x.shape[0] > 1 and everywhere is None
    return F.scaled_dot_product_attention(heads, heads, heads, everywhere, is_causal=is_causal)


PATHS = {  # each with the most variants that it may take
    "padding to a multiple, and shifted windows": (windows, 1),
    "a sliding window": (lambda x: x[-6:].softmax(0), 2),
    "a threshold": (lambda x: x.sin() if x.shape[0] > 5 else x.cos(), 2),
    "one special size": (lambda x: x.sin() if x.shape[0] == 9 else x.cos(), 2),
    "parity": (lambda x: x.sin() if x.shape[0] % 2 else x.cos(), 2),
    "a size of one": (lambda x: x.sin() if x.shape[0] == 1 else x.cos(), 2),
    "a size of one that is squeezed": (lambda x: x.squeeze(0).cos(), 2),
    "padded pooling in ceil mode": (
        lambda x: F.max_pool2d(F.avg_pool2d(x[None], 3, 3, 1, True), 2, 2, 1, ceil_mode=True),
        1,
    ),
    "a square root of a size": (lambda x: x / math.sqrt(x.shape[0]), 1),
    "chunks": (lambda x: torch.cat([part.softmax(0) for part in x.chunk(3)]), 8),
    "torch.cond": (
        lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)),
        1,
    ),
    "a branch that changes no op": (causal_unless_one, 1),
}


@pytest.mark.parametrize("opt", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 9))])
@pytest.mark.parametrize("name", PATHS)
def test_every_size_in_the_range_works(name, opt):
    function, most = PATHS[name]
    compiled = build(model := Model(function), rows(1, opt, 12))
    check(compiled, model, range(1, 13))
    assert len(compiled.variants()) <= most
    assert all("cond" in op for x in compiled.variants() for op, _, _ in x.summary.fallbacks)
    with pytest.raises(InputError, match=r"is 13, outside|not compiled for 'x' of shape \(13, 4\)"):
        compiled(torch.randn(13, 4, device=DEVICE))


def test_two_branches_to_the_same_ops_share_a_variant():
    model = Model(lambda x: x.sin() if x.shape[0] % 2 or x.shape[0] % 3 != 0 else x.cos())
    check(compiled := build(model, rows(2, 9, 12)), model, range(2, 13))
    assert len(compiled.variants()) == 2


def test_a_branch_on_an_empty_input_is_kept():
    model = Model(lambda x: x.sum(0) if x.shape[0] > 0 else x.new_ones(4))
    check(build(model, rows(0, 3, 5)), model, range(6))


def test_a_branch_between_two_inputs_sizes():
    model = Model(lambda x, y: x + y if x.shape[0] == y.shape[0] else x * y.sum())
    compiled = build(model, rows(2, 3, 4), rows(2, 3, 4))
    for sizes in itertools.product((2, 3, 4), repeat=2):
        pair = [torch.randn(size, 4, device=DEVICE) for size in sizes]
        assert_close_at_tf32(compiled(*pair), model(*pair))


def test_a_mask_is_taken_to_be_as_long_as_its_tokens():
    def masked(x, mask):
        missing = x.shape[0] - mask.shape[0]
        return x * (F.pad(mask, (0, 0, 0, missing)) if missing > 0 else mask[: x.shape[0]])

    compiled = build(Model(masked), rows(2, 3, 9), rows(2, 3, 9, dtype=torch.int64))
    assert len(compiled.variants()) == 1
    assert "Checked only for shapes where dimension 0 of input" in refcompiler.explain(compiled)


def test_shared_dims_are_tied():
    shared = rows(1, 3, 5, shared_dims={0: "batch"})
    compiled = build(Model(lambda x, y: x.sum() + y.sum()), shared, shared)
    with pytest.raises(InputError, match="is 2, but must be"):
        compiled(torch.randn(3, 4, device=DEVICE), torch.randn(2, 4, device=DEVICE))


def test_sizes_that_the_model_rejects_are_listed_with_no_warning():
    model = Model(lambda x: x.view(x.shape[0] // 4, 16).tanh())
    compiled = build(model, rows(4, 8, 12))
    check(compiled, model, (4, 8, 12))
    rejected = "rejects the shapes where dimension 0 of input 'x' is 5 to 7 or 9 to 11"
    assert rejected in refcompiler.explain(compiled)


def test_what_max_variants_leaves_out_is_said_as_sizes():
    model = Model(lambda x: x + 1 if x.shape[0] < 5 else x + 2 if x.shape[0] < 9 else x + 3)
    with pytest.warns(RefCompilerWarning, match="input 'x' is 5 to 8: .* max_variants=2"):
        compiled = build(model, rows(2, 3, 12), max_variants=2)
    check(compiled, model, (2, 4, 9, 12))
    assert "Not compiled for the shapes where dimension 0" in refcompiler.explain(compiled)
    with pytest.raises(InputError, match="not compiled for"):
        compiled(torch.randn(6, 4, device=DEVICE))


def test_a_size_that_the_model_fixes_is_an_error():
    with pytest.raises(ExportError, match="makes dimension 0 of input 'x' a constant"):
        build(Model(lambda x: x + x.new_ones(3, 4).cumsum(0)), rows(2, 3, 6))


def test_what_holds_one_program_warns_of_the_other_sizes():
    model, inputs = Model(PATHS["a threshold"][0]), [rows(2, 4, 12)]
    with pytest.warns(RefCompilerWarning, match="exported program is not valid for .* 6 to 12"):
        program = refcompiler.trace(model, inputs)
    with pytest.warns(RefCompilerWarning, match="6 to 12: the exported program excludes them"):
        build(program, *inputs)
    with pytest.warns(RefCompilerWarning, match="the engine, .* 6 to 12"):
        refcompiler.convert_method_to_trt_engine(model, inputs=inputs)


def test_an_exported_program_refuses_the_sizes_of_another_branch():
    with pytest.warns(RefCompilerWarning, match="'x' is 9:"):
        program = refcompiler.trace(Model(PATHS["one special size"][0]), [rows(2, 4, 12)])
    with pytest.raises(InputError, match="the traced model needs"):
        refcompiler.compile(program)(torch.randn(9, 4, device=DEVICE))


def test_a_write_through_a_reshape_is_right_at_each_size():
    def write(x):
        columns = x.t().contiguous()
        columns[:, :6].reshape(-1).zero_()  # a view only while the slice is all of each row
        return columns, windows(x)

    model = Model(write)
    compiled = build(model, rows(2, 4, 12))
    check(compiled, model, range(2, 13))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.to(DEVICE).eval()

    def forward(self, x):
        self.total += self.linear(x).sum(0) if x.shape[0] > 3 else x[0]
        return self.total * 2


def test_variants_share_their_state_through_copies_files_and_refits(tmp_path):
    compiled = build(model := Counter(), rows(1, 5, 8))
    check(compiled, model, (5, 2, 8, 1))
    check(copy.deepcopy(compiled), copy.deepcopy(model), (2, 6, 3))
    refcompiler.save(compiled, tmp_path / "model.rcm")
    loaded = refcompiler.load(tmp_path / "model.rcm")
    assert refcompiler.explain(loaded) == refcompiler.explain(compiled)
    check(loaded, model, (1, 7, 3, 4))
    check(refcompiler.refit(compiled, new := Counter()), new, (2, 6, 1))
    check(refcompiler.refit(loaded, new.state_dict()), new, (6, 2, 8))
    with pytest.raises(OptionError, match="give refit the model or its state dict"):
        refcompiler.refit(compiled, torch.export.export(new, (torch.ones(5, 4, device=DEVICE),)))


@pytest.mark.slow
@pytest.mark.parametrize("name", PATHS)
def test_each_kind_of_variant_is_saved_and_refitted(name, tmp_path):
    function, _ = PATHS[name]
    refcompiler.save(build(Model(function), rows(1, 4, 12)), tmp_path / "model.rcm")
    loaded = refcompiler.load(tmp_path / "model.rcm")
    check(refcompiler.refit(loaded, new := Model(function)), new, (1, 4, 9, 12))
    check(refcompiler.refit(loaded, (new := Model(function)).state_dict()), new, (1, 4, 9, 12))


def test_each_variant_keeps_in_float32_what_calibration_found_too_large():
    model = Model(lambda x: (x * 1e6).abs().sqrt() + (1 if x.shape[0] > 5 else 2))
    batches = [torch.randn(4, 4, device=DEVICE)]  # none is for the second variant
    options = {"enable_autocast": True, "autocast_calibration_dataloader": batches}
    compiled, x = build(model, rows(2, 4, 12), **options), torch.randn(9, 4, device=DEVICE)
    assert len(compiled.variants()) == 2
    torch.testing.assert_close(compiled(x).float() ** 2, model(x) ** 2, atol=1e4, rtol=1e-2)


def test_a_size_is_divided_twice_and_rounded_up():
    model = Model(lambda x: x * -(x.shape[0] // 2 // -4) + x.shape[0] // 3 // -x.shape[0])
    check(build(model, rows(2, 9, 20)), model, range(2, 21))


def test_explain_says_that_broadcasting_ties_two_sizes():
    compiled = build(Model(torch.add), rows(1, 2, 4), rows(1, 2, 4))
    assert "Compiled only for shapes where dimension 0 of" in refcompiler.explain(compiled)
