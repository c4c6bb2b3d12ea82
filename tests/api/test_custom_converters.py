from unittest import mock

import pytest
import torch

import refcompiler
from refcompiler.support import registry

from ..models import Function, accelerated_ops, build, ranged

X = torch.linspace(-2, 2, 12).view(3, 4)


@torch.library.custom_op("tests::halves", mutates_args=())
def halves(x: torch.Tensor, gain: float = 2.0) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clamp(min=0) * gain, x.sum(0)


@halves.register_fake
def _(x, gain=2.0):
    return torch.empty_like(x), x.new_empty(x.shape[1:])


@torch.library.custom_op("tests::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


def convert(net, x, gain):
    return net.where(x < 0, 0, x * gain), net.reduce("SUM", x, [0], False)


def model(x):
    return halves(x + 1)


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(registry.CONVERTERS):
        yield


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
@pytest.mark.parametrize(
    "op", [halves, torch.ops.tests.halves, torch.ops.tests.halves.default, "tests::halves"]
)
def test_a_custom_op_joins_the_segment(op, ir):
    assert refcompiler.converter(op)(convert) is convert
    compiled = refcompiler.compile(Function(model), ir, [X], min_block_size=1)
    torch.testing.assert_close(compiled(X), model(X))
    assert accelerated_ops(compiled) == ["aten.add.Tensor", "tests.halves.default"]


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"dtypes": [torch.float16]}, "not supported for torch.float32"),
        ({"check": lambda x, gain: f"a gain of {gain}"}, "a gain of 2.0"),
        ({"dynamic_shapes": False}, "not supported with dynamic shapes"),
    ],
)
def test_what_a_converter_declines_runs_in_pytorch(claims, reason):
    refcompiler.converter(halves, **claims)(convert)
    compiled = build(model, ranged(1, 3, 5, 4), device="cpu")
    torch.testing.assert_close(compiled(X), model(X))
    assert reason in refcompiler.explain(compiled)


def test_dynamic_shapes_are_the_default():
    refcompiler.converter(halves)(convert)
    compiled = build(model, ranged(1, 3, 5, 4), device="cpu", require_full_compilation=True)
    torch.testing.assert_close(compiled(X[:2]), model(X[:2]))


def test_a_users_converter_replaces_ours():
    refcompiler.converter("torch.ops.aten.sin.default")(lambda net, x: x * 3)
    assert torch.equal(build(torch.sin, X)(X), X * 3)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda net, x, gain: x, r"must return 2 network value\(s\), not \['Value'\]"),
        (lambda net, x, gain: None, "NoneType"),
        (lambda net, x, gain: (x, x), r"shape \(3, 4\) where PyTorch has \(4,\)"),
        (lambda net, x: x, "takes 2 positional arguments"),
    ],
)
def test_a_faulty_converter_is_named(faulty, message):
    refcompiler.converter(halves)(faulty)
    with pytest.raises(refcompiler.RefCompilerError, match=f"tests.halves.*{message}"):
        build(model, X)


@pytest.mark.parametrize(
    ("ops", "claims", "message"),
    [
        ([convert], {}, "is not an operator"),
        ([], {}, "needs an op"),
        ([clear], {}, "writes to no argument"),
        ([halves], {"dtypes": [torch.float64]}, "dtypes must be"),
        ([halves], {"dtypes": torch.float32}, "dtypes must be"),
        ([halves], {"check": "no"}, "check must be"),
    ],
)
def test_bad_registrations(ops, claims, message):
    with pytest.raises(refcompiler.RefCompilerError, match=message):
        refcompiler.converter(*ops, **claims)
