"""A failure is a `RefCompilerError` that leads with its cause, or a fallback with a reason."""

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.lowering import folding
from refcompiler.torch_compat import FakeTensorMode

from ..models import Function, build

X = torch.linspace(-2, 2, 12).view(3, 4)


def fake_linear():
    with FakeTensorMode():
        return nn.Linear(4, 4)


def repoints(x):
    y, z = x * 2, x * 3
    y.set_(z)
    z.add_(1)
    return y + 1


def differentiates(x):
    with torch.enable_grad():
        z = x.detach().requires_grad_()
        return torch.autograd.grad((z**3).sum(), z)[0]


@pytest.mark.parametrize(
    ("make", "example", "cause"),
    [
        (lambda: nn.Linear(5, 2), X, "^RuntimeError: a and b must have same reduction dim"),
        (lambda: nn.LazyLinear(2), X, "^weight is lazy"),
        (lambda: nn.Linear(4, 2, device="meta"), X, "^weight is on the meta device"),
        (nn.ReLU, X.to("meta"), "^an example input is a meta"),
        (nn.ReLU, X.to_sparse(), "^an example input is a meta, nested or sparse"),
        (fake_linear, X, "fake"),
        (lambda: Function(repoints), X, "^aten.set_.* another's memory"),
        (lambda: Function(lambda x: x.t_() * 2), X, "^aten.t_.* shape of an input"),
    ],
)
def test_a_refusal_leads_with_its_cause(make, example, cause):
    with pytest.raises(RefCompilerError, match=f"(?i){cause}") as refusal:
        build(make(), example)
    assert "control flow" not in str(refusal.value)


def test_only_a_branch_on_data_gets_advice_on_control_flow():
    with pytest.raises(RefCompilerError, match=r"control flow.*torch_compile"):
        build(Function(lambda x: x if x.sum() > 0 else -x), X)


@pytest.fixture
def broken_pass(monkeypatch):
    monkeypatch.setattr(folding, "fold_constants", lambda graph: {}["a fault of ours"])


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_an_internal_exception_becomes_our_error(ir, broken_pass):
    with pytest.raises(RefCompilerError, match="KeyError: 'a fault of ours'") as raised:
        refcompiler.compile(nn.Tanh(), ir, [X], pass_through_build_failures=True)(X)
    assert isinstance(raised.value.__cause__, KeyError)


def test_under_torch_compile_it_is_a_fallback_that_is_said_once(broken_pass):
    compiled = torch.compile(lambda x: x.tanh(), backend="refcompiler")
    with pytest.warns(RefCompilerWarning, match="runs in PyTorch instead: KeyError") as said:
        torch.testing.assert_close([compiled(X), compiled(X)], [X.tanh()] * 2)
    assert len(said) == 1


@pytest.mark.parametrize(
    ("function", "reason"), [(repoints, "another's memory"), (differentiates, "gradients on")]
)
def test_what_engines_cannot_do_falls_back_with_a_reason(function, reason):
    with pytest.warns(RefCompilerWarning, match=reason):
        torch.testing.assert_close(torch.compile(function, backend="refcompiler")(X), function(X))


def test_only_the_ops_with_a_size_past_32_bits_stay_in_pytorch():
    compiled = build(Function(lambda x: x[:1, :1].expand(2**31 + 5, 1)[-3:] + 1), X)
    assert compiled(X).tolist() == [[-1]] * 3
    assert "32 bits" in refcompiler.explain(compiled)
    assert compiled.summary.segments
