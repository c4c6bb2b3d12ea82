"""Control flow runs in PyTorch, and the bodies that it calls are segments."""

import dataclasses
import logging

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import refcompiler
from conformance.semantics.test_control_and_complex import Layers
from refcompiler.lowering.bodies import REASON
from refcompiler.support import registry
from tests.models import DEVICE, accelerated_ops, assert_close_at_tf32, build, ranged, reloaded


def make(function):
    return Layers(function).to(DEVICE).eval()


def branch(m, x):
    branches = lambda t: (m.first(t).relu_(), t.tanh()), lambda t: (m.second(t), t.sin())
    first, second = torch.cond(x.sum() > 0, *branches, (x * 2,))
    return first.softmax(-1), second


def nested(m, x):
    def inner(t):
        return torch.cond(t.mean() > 1.8, lambda u: m.first(u), lambda u: m.second(u), (t + 1,))

    return torch.cond(x.sum() > 0, inner, lambda t: t.cos(), (x,))


def flat_operand(m, x):
    """No input of the branches has the batch as a size."""
    branches = (lambda t: m.first(t.view(-1, 8))), (lambda t: m.second(t.view(-1, 8)))
    return torch.cond(x.sum() > 0, *branches, (x.flatten(),))


def loop(m, x):
    def step(count, state):
        return count + 1, m.first(state).tanh() + x

    limit = (x.sum() > 0) * 3  # so that some calls never enter the loop
    return torch.while_loop(lambda count, _: count < limit, step, (limit * 0, x))[1]


def running(m, x):
    def step(state, row):
        state = (m.first(state) + row).tanh()
        return state, m.second(state)

    return scan(step, x.new_zeros(8), x)


# The count of segments, and of the linear layers in them.
PROGRAMS = {
    branch: (4, 2),
    nested: (5, 2),
    flat_operand: (3, 2),
    loop: (3, 1),
    running: (1, 2),
}


def check(compiled, model, batches):
    for batch in batches:
        for shift in (-1, 0.2, 1):
            x = torch.rand(batch, 8, device=DEVICE) / 4 + shift
            actual = compiled(x)
            assert_close_at_tf32(actual, model(x))
            assert actual is not x


@pytest.mark.parametrize("function", PROGRAMS)
def test_bodies_are_segments_at_any_batch(function, tmp_path):
    model = make(function)
    compiled = build(model, ranged(1, 3, 6, 8))
    for module in (compiled, reloaded(compiled, tmp_path)):
        check(module, model, (1, 6))
        assert {reason for *_, reason in module.summary.fallbacks} == {REASON}
        segments = module.summary.segments.values()
        linears = sum(ops.get("aten.linear.default", 0) for ops in segments)
        assert (len(segments), linears) == PROGRAMS[function]
        assert module.executor != "pytorch"


@pytest.mark.parametrize("function", [branch, loop, pytest.param(running, marks=pytest.mark.slow)])
def test_under_torch_compile(function):
    compiled = build(model := make(function), ir="torch_compile")
    check(compiled, model, (3, 5))
    model.first.weight.neg_()  # the body's engine holds the old weight
    check(compiled, model, (5,))
    assert "aten.linear.default" in accelerated_ops(compiled)


def test_refit_and_the_cache_reach_the_bodies(tmp_path, caplog):
    cache = {"cache_built_engines": True, "reuse_cached_engines": True}
    x, model, other = torch.randn(3, 8, device=DEVICE), make(branch), make(branch)
    with caplog.at_level(logging.DEBUG, "refcompiler"):
        for each in (model, model, other):
            compiled = build(each, x, engine_cache_dir=tmp_path, **cache)
            check(compiled, each, (3,))
    assert caplog.text.count("reusing") == 1
    check(refcompiler.refit(compiled, model), model, (3,))


@pytest.mark.parametrize("option", [{"ops": ["aten.linear"]}, {"modules": ["second"]}])
def test_what_is_listed_for_pytorch_stays_there_in_a_body(option):
    model = make(lambda m, x: branch(m, m.second(x)))
    options = {f"torch_executed_{kind}": names for kind, names in option.items()}
    compiled = build(model, ranged(2, 3, 6, 8), use_fast_partitioner=False, **options)
    check(compiled, model, (3,))
    assert "aten.linear.default" not in accelerated_ops(compiled)


def test_an_op_that_fails_to_build_leaves_the_rest_of_its_body(monkeypatch):
    op, model = (
        torch.ops.aten.sin.default,
        make(lambda m, x: map_rows(lambda row: m.first(row).sin(), x)),
    )
    broken = dataclasses.replace(registry.CONVERTERS[op], convert=lambda *_: None)
    monkeypatch.setitem(registry.CONVERTERS, op, broken)
    with pytest.warns(refcompiler.RefCompilerWarning, match="aten.sin"):
        compiled = build(model, ranged(1, 3, 6, 8), pass_through_build_failures=False)
    check(compiled, model, (2,))
    assert set(accelerated_ops(compiled)) == {"aten.linear.default"}


def test_a_body_that_writes_to_its_operand_is_refused():
    def writes(x):
        return torch.cond(x.sum() > 0, lambda t: t.add_(1).sin(), torch.cos, (x,)) + x

    with pytest.raises(refcompiler.RefCompilerError):
        build(writes, torch.ones(3, device=DEVICE))
