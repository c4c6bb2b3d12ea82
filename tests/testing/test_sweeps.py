"""Each variation of a sweep gives an op the operands that its name promises."""

import unittest

import pytest
import torch

from conformance.ops import test_sweeps
from refcompiler.testing import Adapter, opinfo
from refcompiler.testing.gradients import WithGradients
from refcompiler.testing.oracle import op_kinds
from refcompiler.testing.runner.execution import oracle_for
from refcompiler.testing.sweeps import arguments, bundles, surroundings, variations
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
