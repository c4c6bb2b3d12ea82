"""A failure is a `RefCompilerError` that leads with its cause, or a fallback with a reason."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.errors import InputError
from refcompiler.lowering import folding
from refcompiler.torch_compat import FakeTensorMode, compile_lock, make_fx
from refcompiler.tuning import search

from ..models import Function, build, ranged

X = torch.linspace(-2, 2, 12).view(3, 4)
SMALL = {"min_block_size": 1}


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


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.nn.functional.linear else result


def test_a_weight_that_overrides_functions_is_refused():
    model = nn.Linear(4, 2)
    model.weight = Doubling(model.weight.detach())
    with pytest.raises(RefCompilerError, match=r"^weight has a __torch_function__"):
        build(model, X)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(RefCompilerError, match="TorchScript"):
        build(torch.jit.trace(nn.Linear(4, 2), X), X)


def tangent_of(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, X * 2))).tangent


@pytest.mark.parametrize("transform", [tangent_of, lambda f: torch.vmap(f)(X.expand(2, 3, 4))])
def test_a_compiled_module_refuses_to_be_transformed(transform):
    with pytest.raises(RefCompilerError, match="under vmap, grad or forward-mode AD"):
        transform(build(nn.Tanh(), X))


def test_a_tangent_survives_torch_compile():
    compiled = torch.compile(lambda x: x.tanh(), backend="refcompiler", options=SMALL)
    compiled(X)
    with pytest.warns(RefCompilerWarning, match="forward-mode AD"):
        torch.testing.assert_close(tangent_of(compiled), tangent_of(torch.tanh))


def test_a_fixed_zero_keeps_its_sign():
    compiled = build(lambda x, scale: 1 / (x.exp() * scale), X, 0.0)
    assert compiled(X, 0.0).isposinf().all()
    with pytest.raises(RefCompilerError, match=r"is -0\.0, but was fixed at 0\.0"):
        compiled(X, -0.0)


@pytest.mark.parametrize(
    ("function", "size"), [(lambda x: x[1:] * 2, 0), (lambda x: torch.cat([x[-2:], x]), 1)]
)
def test_a_size_that_is_too_short_for_a_traced_slice_needs_a_variant(function, size, tmp_path):
    rows = ranged(0, 3, 5, 4)
    torch.testing.assert_close(build(function, rows, device="cpu")(X[:size]), function(X[:size]))
    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(Function(function), (torch.ones(4, 4),), dynamic_shapes=shapes)
    with pytest.warns(RefCompilerWarning, match="the compiled module refuses"):
        compiled = refcompiler.compile(program, inputs=[rows], device="cpu", min_block_size=1)
    refcompiler.save(compiled, tmp_path / "saved")
    for module in compiled, refcompiler.load(tmp_path / "saved", device="cpu"):
        torch.testing.assert_close(module(X[:2]), function(X[:2]))
        with pytest.raises(InputError):
            module(X[:size])


def test_a_strict_export_that_lost_autocasts_dtypes_is_refused():
    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.T

    program = torch.export.export(Function(mixed), (X,), strict=True)
    with pytest.raises(RefCompilerError, match=r"was exported as torch\.float32.*strict=False"):
        refcompiler.compile(program)


def test_what_a_call_asks_and_the_trace_cannot_follow_is_warned_of():
    compiled = build(Function(lambda d: torch.cat([*d.values()])), {"a": X, "b": -X})
    with pytest.warns(RefCompilerWarning, match=r"order that was traced: \['a', 'b'\]"):
        compiled({"b": -X, "a": X})
    with pytest.warns(RefCompilerWarning, match="autocast"), torch.autocast("cpu"):
        compiled({"a": X, "b": -X})


def test_dividing_by_a_size_of_zero_is_our_error():
    rows = refcompiler.Input(min_shape=(0, 4), opt_shape=(3, 4), max_shape=(8, 4))
    compiled = build(Function(lambda x: x.roll(1, 0)), rows, device="cpu", min_block_size=9)
    with pytest.raises(RefCompilerError, match="divides by a size"):
        compiled(torch.ones(0, 4))


def test_dynamo_cannot_compile_on_another_thread_while_a_graph_is_traced(monkeypatch):
    held, compile_program = [], search.compile_program

    def watched(*args):
        with ThreadPoolExecutor(1) as pool:
            held.append(not pool.submit(compile_lock.acquire, blocking=False).result())
        return compile_program(*args)

    monkeypatch.setattr(search, "compile_program", watched)
    torch.compile(lambda x: x.sin() + 1, backend="refcompiler")(X)
    assert held == [True]


def test_a_compiled_function_runs_while_another_thread_traces():
    compiled = torch.compile(lambda x: x.sin() + 1, backend="refcompiler")
    expected, results = compiled(X), []

    def traced(x):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(torch.no_grad()(compiled), X).result())
        return x

    make_fx(traced, X)
    assert torch.equal(results[0], expected)
