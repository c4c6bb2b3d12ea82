"""Each variation of a sweep gives an op the operands that its name promises."""

import itertools
import unittest

import pytest
import torch

from conformance.ops import test_sweeps
from refcompiler.testing import Adapter, opinfo
from refcompiler.testing.gradients import WithGradients
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.oracle import op_kinds
from refcompiler.testing.runner.execution import oracle_for
from refcompiler.testing.sweeps import arguments, bundles, surroundings, trials, variations
from refcompiler.torch_compat import TorchDispatchMode

CPU = torch.device("cpu")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op_kinds.name_of(op), args))
        return op(*args, **kwargs or {})


def case_of(op_name, *varied):
    dtypes = {variation.dtype_name for variation in varied}
    names = {op_name: {dtype: list(opinfo.samples(op_name, dtype)) for dtype in dtypes}}
    return bundles.bundle(names, varied, lambda *_: None, "sweep", CPU)


def received(op_name, variation, aten_name=None):
    """The positional arguments that reach the ATen op when eager runs the case."""
    case = case_of(op_name, variation)
    [(args, _)] = case.calls(CPU, count=1)
    with Calls() as calls:
        case.build(CPU)(*args)
    return next(args for name, args in calls.seen if name == (aten_name or op_name))


@pytest.mark.parametrize(
    ("op_name", "aten_name", "rank"),
    [("tanh", None, 4), ("nn.functional.adaptive_max_pool3d", "adaptive_max_pool3d", 5)],
)
def test_channels_last_reaches_images_and_volumes(op_name, aten_name, rank):
    x, *_ = received(op_name, variations.channels_last(), aten_name)
    assert (x.dim(), x.stride(1), x.is_contiguous()) == (rank, 1, False)


def test_a_new_shape_keeps_the_values_in_the_domain():
    [x] = received("acos", variations.in_shape(9, 18))
    assert x.shape == (9, 18)
    assert x.abs().max() <= 1


def test_mixed_dtypes_reach_the_optional_operand():
    name = "binary_cross_entropy_with_logits"
    args = received(
        f"nn.functional.{name}", variations.with_one_operand_in(torch.float64, -1), name
    )
    dtypes = [x.dtype for x in args if torch.is_tensor(x)]
    assert len(dtypes) > 2
    assert dtypes == [torch.float32] * (len(dtypes) - 1) + [torch.float64]


@pytest.mark.parametrize(("axis", "floor"), [("layouts", 2.0**-20), ("float64", 2.0**-49)])
@pytest.mark.parametrize("group", sorted(test_sweeps.GROUPS.keys() - {"narrowing-casts"}))
def test_no_op_loosens_the_check_of_the_others_in_its_case(group, axis, floor):
    case = test_sweeps.cases.get(f"sweeps/{group}/{axis}", CPU)
    assert oracle_for(case, Adapter(), CPU).floor == floor


def test_wide_integers_fit_no_other_dtype():
    [x] = received("neg", variations.beyond_32_bits())
    assert not torch.equal(x.double().long(), x)


def test_wide_integers_leave_out_ops_with_float_results():
    with pytest.raises(unittest.SkipTest):
        case_of("sin", variations.beyond_32_bits())


def test_slices_are_taken_in_the_graph_and_have_an_offset():
    assert all(x.storage_offset() for x in received("bucketize", surroundings.on_slices())[:2])


def test_one_tensor_is_both_operands():
    first, second = received("sub", surroundings.on_one_tensor())
    assert first is second


def test_a_scalar_takes_the_last_tensors_place():
    assert received("pow", arguments.with_scalar(-1, 1.5))[1] == 1.5


def test_changed_numbers_reach_the_op():
    sample = next(x for x in opinfo.samples("cumsum", "float32").values() if x.args[1] == 1)
    changed = [[x.args[1] for x in each.edit(sample)] for each in arguments.with_changed_numbers()]
    assert changed == [[1 - sample.tensors[0].dim()], [0], [], [8]]
    assert received("cumsum", arguments.with_changed_numbers()[0])[1] < 0


@pytest.mark.parametrize(("op_name", "is_view"), [("transpose", True), ("clone", False)])
def test_later_writes_reach_only_a_view(op_name, is_view):
    case = case_of(op_name, surroundings.then_written(variations.unchanged()))
    [([x], _)] = case.calls(CPU, count=1)
    before = x.clone()
    case.build(CPU)(x)
    assert torch.equal(x, before * 2 + is_view)


@pytest.mark.parametrize("op_name", ["i0", "sum"])
def test_special_values_reach_ops_whose_samples_are_all_small(op_name):
    x, *_ = received(op_name, variations.on_values("nan"))
    assert x.isnan().any()


@pytest.mark.parametrize("first", [False, True])
def test_weights_are_stored_in_the_module(first):
    case = case_of("sub", variations.with_weights("float32", first=first))
    module, [([x], _)] = case.build(CPU), case.calls(CPU, count=1)
    [weight] = module.buffers()
    with Calls() as calls:
        module(x)
    assert calls.seen[0][1][0] is (weight if first else x)


@pytest.mark.parametrize("first", [False, True])
def test_a_frozen_operand_gets_no_gradient(first):
    case = case_of("mul", surroundings.partly_frozen(first))
    [(args, _)] = case.calls(CPU, count=1)
    gradients = WithGradients(case.build(CPU))(*args)["gradients"]
    assert [bool(x.any()) for x in gradients.values()] == [not first, first]


def test_a_trial_gives_eagers_results_and_leaves_the_sample_alone():
    sample = Sample(torch.Tensor.add_, (torch.zeros(2), 1), {})
    assert [x.tolist() for x in trials.results(sample)] == [[1, 1]]
    assert trials.writes_to_an_operand(sample)
    assert not sample.tensors[0].any()


@pytest.mark.parametrize(
    ("op", "other"),
    [(torch.sum, 2), (torch.take, torch.tensor([9])), (torch.Tensor.repeat, (2**33, 1))],
    ids=["invalid shape", "invalid value", "too large"],
)
def test_a_failed_trial_has_no_results(op, other):
    assert trials.results(Sample(op, (torch.ones(2, 2), other), {})) == []


def test_broadcast_operands_have_a_stride_of_0():
    assert all(0 in x.stride() for x in received("mm", variations.broadcast()))


def test_an_operand_that_the_op_writes_to_is_not_broadcast():
    def edited(**kwargs):
        operands = torch.arange(2), torch.ones(2, 4)
        return list(
            variations.broadcast().edit(Sample(torch.nn.functional.embedding, operands, kwargs))
        )

    assert edited() and not edited(max_norm=1.0)


def test_a_long_vector_leaves_out_ops_that_square_its_length():
    assert received("cumsum", variations.as_long_vector(1031))[0].shape == (1031,)
    with pytest.raises(unittest.SkipTest):
        case_of("diagflat", variations.as_long_vector(1031))


@pytest.mark.parametrize(
    ("op", "numbers", "changed"),
    [
        (torch.transpose, (0, 1), (-3, -2)),
        (torch.unsqueeze, (1,), (-3,)),
        (torch.topk, (2, 1), (2, -2)),
        (torch.roll, (1, 0), (1, -3)),
    ],
)
def test_only_dimensions_become_negative(op, numbers, changed):
    sample = Sample(op, (torch.arange(120.0).view(5, 4, 6), *numbers), {})
    assert [x.args[1:] for x in arguments.with_negative_dims().edit(sample)] == [changed]


@pytest.mark.parametrize(("op", "suits"), [(torch.add, 1), (torch.div, 0), (torch.sum, 0)])
def test_a_wide_number_suits_ops_that_accept_it_and_give_integers(op, suits):
    edited = arguments.with_wide_number().edit(Sample(op, (torch.arange(3), 0), {}))
    assert [x.args[1] > 2**32 for x in edited] == [True] * suits


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_op_meets_both_sides_of_its_own_numbers(dtype):
    sample = Sample(torch.nn.functional.hardtanh, (torch.zeros(5), -0.3, 0.7), {})
    [(x, *bounds)] = (x.args for x in arguments.on_its_own_numbers(dtype).edit(sample))
    assert x.dtype == dtype
    for bound in bounds:
        gaps = x.double() - bound
        near = gaps[gaps.abs() < 3 * torch.finfo(dtype).eps]
        assert set(near.sign().tolist()) == ({-1, 0, 1} if dtype == torch.float32 else {-1, 1})


def test_doubles_are_too_large_and_too_small_for_float32():
    calls = [x for (x,), _ in case_of("neg", variations.beyond_float32()).calls(CPU)]
    assert all(x.dtype == torch.float64 and x.isfinite().all() and x.any() for x in calls)
    assert any(x.float().isinf().any() for x in calls) and any(not x.float().any() for x in calls)


def test_every_value_meets_every_other():
    x, y = received("atan2", variations.on_all_pairs(0, 1, -2))
    pairs = torch.stack([x, y], -1).view(-1, 2).tolist()
    assert sorted(map(tuple, pairs)) == sorted(itertools.product([0, 1, -2], repeat=2))


def test_integer_constants_are_made_in_the_program():
    variation = surroundings.as_integer_constants(torch.int16)
    assert received("neg", variation)[0].dtype == torch.int16
    assert [x.dtype for x in case_of("neg", variation).calls(CPU)[0][0]] == [torch.float32]


def test_a_fill_is_one_number_throughout():
    x, *_ = received("cumsum", surroundings.on_a_fill())
    assert x.numel() > 1 and x.unique().tolist() == [0.5]


def test_a_flipped_input_is_written_to_after_the_op_has_read_it():
    case = case_of("clone", surroundings.after_a_flip())
    [([x], _)] = case.calls(CPU, count=1)
    before = x.clone()
    [result] = case.build(CPU)(x).values()
    assert torch.equal(result, before.flip(-1)) and torch.equal(x, before + 1)


def test_a_view_sees_a_later_write_and_causes_none():
    case = case_of("ravel", *surroundings.as_views())
    [([x, y], _)] = case.calls(CPU, count=1)
    doubled, base = x * 2, y + 1
    view, (negated, tripled) = case.build(CPU)(x, y).values()
    assert torch.equal(view, doubled.ravel())
    assert torch.equal(negated, -base.ravel()) and torch.equal(tripled, base * 3)
    with pytest.raises(unittest.SkipTest):
        case_of("clone", *surroundings.as_views())


def test_siblings_share_their_tensors_and_differ_in_one_number():
    x = torch.arange(12.0).view(3, 4)
    [family] = arguments.beside_its_siblings().edit(Sample(torch.roll, (x, 1, 0), {}))
    found = sorted(y.tolist() for y in trials.results(family))
    assert len(family.tensors) == 1
    assert found == sorted(x.roll(*numbers).tolist() for numbers in [(1, 0), (-1, 0), (1, 1)])


def test_a_sibling_stays_in_the_domain_of_its_op():
    sample = Sample(torch.pow, (torch.tensor([0.0, 2.0]), 2), {})
    [family] = arguments.beside_its_siblings().edit(sample)
    assert [y.tolist() for y in trials.results(family)] == [[0, 4], [0, 8]]


def test_equal_sizes_reach_every_operand():
    assert [x.shape for x in received("bmm", variations.with_equal_sizes())] == [(4, 4, 4)] * 2


def test_each_band_is_one_call():
    case = case_of("exp", variations.in_bands(torch.float16, (1, 2), (-9, -8)))
    first, _, second, _ = (x for (x,), _ in case.calls(CPU))
    assert first.dtype == torch.float16
    assert 1 <= first.min() < first.max() <= 2 and -9 <= second.min() < second.max() <= -8


def test_a_binary_op_gets_the_given_operands():
    x, y = received("mul", variations.on_operands(torch.ones(3, dtype=torch.uint8), 2.5))
    assert (x.dtype, y) == (torch.uint8, 2.5)


@pytest.mark.parametrize("span", [2, 7, 10])
def test_joined_groups_have_each_op_once_but_the_narrowing_casts(span):
    joined = test_sweeps.groups_of(test_sweeps.Sweep([], span=span))
    ops = itertools.chain(*joined.values(), test_sweeps.NARROWING_CASTS)
    assert sorted(ops) == sorted(itertools.chain(*test_sweeps.GROUPS.values()))


def test_complex_numbers_reach_the_factors():
    case = case_of("addmm", arguments.with_complex_numbers())
    [(args, _)] = case.calls(CPU, count=1)
    [label] = case.build(CPU)(*args)
    assert all(x.is_complex() for x in args)
    assert label.count("0.5j") == 2


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_one_element_takes_each_value(shape):
    case = case_of("softmax", variations.on_one_element(shape, 1.5, -torch.inf))
    firsts = [args[0] for args, _ in case.calls(CPU)]
    assert {(x.shape, x.item()) for x in firsts} == {(shape, 1.5), (shape, -torch.inf)}
