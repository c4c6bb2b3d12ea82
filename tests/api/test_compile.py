"""The export front door, and the module that it returns."""

import copy
import dataclasses
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import refcompiler
from refcompiler import Input, RefCompilerError, RefCompilerWarning
from refcompiler.conversion import library
from refcompiler.ir import graphs
from refcompiler.ir.program import flatten, move
from refcompiler.runtime import build_pool
from refcompiler.support import registry

from ..models import (
    Function,
    accelerated_ops,
    assert_close_at_tf32,
    build,
    children,
    conv_net,
    ranged,
)

aten = torch.ops.aten
X = torch.linspace(-2, 2, 384).view(2, 3, 8, 8)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


SOURCES = {
    "module": lambda model: model,
    "symbolic_trace": torch.fx.symbolic_trace,
    "exported": lambda model: torch.export.export(model, (X,)),
    "unlifted": lambda model: torch.export.export(model, (X,)).module(),
    "decomposed": lambda model: torch.export.export(model, (X,)).run_decompositions(),
    "reloaded": lambda model: reloaded(torch.export.export(model, (X,))),
}


@pytest.mark.parametrize("ir", ["default", "dynamo", "torch_compile"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_model_through_every_door(source, ir):
    model = conv_net()
    before = copy.deepcopy(model.state_dict())
    compiled = refcompiler.compile(SOURCES[source](model), ir, [X], min_block_size=1, device="cpu")
    assert isinstance(compiled, nn.Module)
    assert_close_at_tf32(compiled(X), model(X))
    assert accelerated_ops(compiled) == ["aten.convolution.default", "aten.relu.default"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_two_step_spelling():
    model = conv_net()
    program = refcompiler.dynamo.trace(model, [ranged(1, 1, 4, 3, 8, 8)], device="cpu")
    code = program.graph_module.code
    compiled = refcompiler.dynamo.compile(program, min_block_size=1)
    for x in (X[:1], X.repeat(2, 1, 1, 1)):
        assert_close_at_tf32(compiled(x), model(x))
    assert children(compiled) == ["_run_on_acc_0"]
    assert program.graph_module.code == code


def test_an_unlifted_module_is_traced_again_if_its_weights_were_converted():
    model = conv_net()
    unlifted = torch.export.export(model, (X,)).module()
    assert build(unlifted.half(), X.half())(X.half()).dtype == torch.float16


def test_an_unbounded_dimension_gets_a_bound_and_a_warning():
    program = torch.export.export(nn.Tanh(), (torch.ones(5),), dynamic_shapes=[{0: Dim("n")}])
    with pytest.warns(RefCompilerWarning, match="dimension 0 of input 'input' has no upper.*16"):
        assert refcompiler.compile(program, min_block_size=1)(torch.zeros(16)).shape == (16,)
    bounded = refcompiler.compile(program, inputs=[ranged(1, 5, 99)], min_block_size=1)
    assert bounded(torch.zeros(99)).shape == (99,)


def test_a_derived_dimension_without_its_root():
    model = Function(lambda x: x.view(-1, 2).sum(1) * x.shape[0])
    shapes = [({0: 2 * Dim("n", min=2, max=8)},)]
    program = torch.export.export(model, (torch.ones(6),), dynamic_shapes=shapes)
    compiled = refcompiler.compile(program, min_block_size=1)
    assert compiled(torch.ones(10)).tolist() == [20] * 5
    with pytest.raises(RefCompilerError, match=r"is 9, but must be 2\*s"):
        compiled(torch.ones(9))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ir": "ts", "inputs": [X]}, "ir must be"),
        ({}, "give example tensors or Inputs"),
        ({"inputs": [X], "arg_inputs": [X]}, "give only one"),
        ({"kwarg_inputs": [X]}, "kwarg_inputs must be a dict"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RefCompilerError, match=message):
        refcompiler.compile(conv_net(), **arguments)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X.half()], "has dtype torch.float16"),
        ([X[:1]], "dimension 0 of input 'input' is 1, but must be 2"),
        ([X, X], "expected 1 inputs"),
        ([ranged(1, 2, 4, 3, 8, 8)], "the exported program fixes it at 2"),
    ],
)
def test_examples_that_contradict_an_exported_program(inputs, message):
    with pytest.raises(RefCompilerError, match=message):
        refcompiler.compile(SOURCES["exported"](conv_net()), inputs=inputs)


class Scaled(nn.Module):
    def forward(self, left, right, scale):
        return (left + right) * scale


@pytest.fixture(scope="module")
def scaled():
    inputs = [ranged(2, 3, 5, 4), ranged(2, 3, 5, 4, name="addend"), 2]
    return refcompiler.compile(Scaled(), inputs=inputs, min_block_size=1, device="cpu")


ONES = torch.ones(3, 4)


@pytest.mark.filterwarnings("ignore:TensorRT segments run on")
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ONES, ONES), r"expected 3 inputs \(left, right, scale\), but got 2"),
        ((ONES, ONES, 2, 2), "expected 3 inputs"),
        (
            (ONES.half(), ONES, 2),
            "'left' has dtype torch.float16, but was compiled for torch.float32",
        ),
        ((ONES, ONES.to("meta"), 2), "'addend' has device meta, but was compiled for cpu"),
        ((ONES[0], ONES, 2), "'left' has rank 1"),
        ((ONES, [1.0], 2), "'addend' must be a tensor, not list"),
        (
            (ONES[:1], ONES[:1], 2),
            "dimension 0 of input 'left' is 1, outside the compiled range 2 to 5",
        ),
        ((torch.ones(6, 4),) * 2 + (2,), "is 6, outside the compiled range 2 to 5"),
        ((ONES, ONES[:, :3], 2), "dimension 1 of input 'addend' is 3, but must be 4"),
        (
            (ONES, ONES[:2], 2),
            "input 'addend' is 2, but must be .* 3 from dimension 0 of input 'left'",
        ),
        ((ONES, ONES, 3), "'scale' is 3, but was fixed at 2"),
        ((ONES, ONES, 2.0), "'scale' is 2.0, but was fixed at 2"),
    ],
)
def test_a_bad_call_names_the_input_and_does_no_harm(scaled, args, message):
    scaled(ONES, ONES, 2)
    with pytest.raises(RefCompilerError, match=message):
        scaled(*args)
    assert torch.equal(scaled(ONES, scale=2, right=ONES), 4 * ONES)


def test_a_condition_that_tracing_relied_on_is_checked():
    with pytest.warns(RefCompilerWarning, match="4 to 5, 7 to 8 or 10 to 11"):
        compiled = build(
            lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1,
            ranged(3, 6, 12),
            device="cpu",
            max_variants=1,
        )
    assert compiled(torch.zeros(9)).tolist() == [1] * 9
    with pytest.raises(RefCompilerError, match=r"the traced model needs .* = 7 from dimension 0"):
        compiled(torch.zeros(7))


def test_a_size_of_one_is_refused_where_eager_would_squeeze_it():
    with pytest.warns(RefCompilerWarning, match="the compiled module refuses"):
        compiled = build(
            lambda x: (x + 1).squeeze(), ranged(1, 2, 4, 1, 3), device="cpu", max_variants=1
        )
    assert compiled(torch.ones(2, 1, 3)).shape == (2, 3)
    with pytest.raises(RefCompilerError, match="is 1, outside the compiled range 2 to 4"):
        compiled(torch.ones(1, 1, 3))


def test_a_mutated_input_may_not_overlap_another():
    x = torch.ones(4)
    compiled = build(lambda a, b: a.add_(1) * b, x[:2], x[2:])
    assert compiled(x[:2], x[2:]).tolist() == [2, 2]
    with pytest.raises(RefCompilerError, match="shares memory"):
        compiled(x[:2], x[1:3])
    assert x.tolist() == [2, 2, 1, 1]


def test_the_callers_autocast_and_gradients_do_not_reach_a_compiled_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    compiled = build(model, x, torch_executed_ops=[aten.linear])
    with torch.autocast("cpu"), torch.enable_grad():
        with pytest.warns(RefCompilerWarning, match="requires a gradient|autocast around") as seen:
            result = compiled(x.clone().requires_grad_())
        assert len(seen) == 2
        assert torch.is_grad_enabled()
    assert not result.requires_grad
    torch.testing.assert_close(result, model(x))


@pytest.fixture
def broken_sin(monkeypatch):
    """A converter whose network the real builder rejects: it sums booleans."""

    def convert(net, x):
        return x + net.reduce("SUM", x > 0, [0], True).to(x.dtype)

    entry = registry.CONVERTERS[aten.sin.default]
    monkeypatch.setitem(
        registry.CONVERTERS, aten.sin.default, dataclasses.replace(entry, convert=convert)
    )


def around_tanh(x):
    return (x.sin() * 2).tanh() + 1


def test_an_op_that_fails_to_build_runs_in_pytorch(broken_sin):
    with pytest.warns(
        RefCompilerWarning, match=r"(?i)aten.sin.default .*runs in PyTorch.*TensorRT-RTX.*bool"
    ):
        compiled = build(
            around_tanh, X, torch_executed_ops=[aten.tanh], pass_through_build_failures=False
        )
    assert children(compiled) == [
        "_run_on_gpu_0",
        "_run_on_acc_1",
        "_run_on_gpu_2",
        "_run_on_acc_3",
    ]
    assert torch.equal(compiled(X), around_tanh(X))
    assert "it failed to build" in refcompiler.explain(compiled)


@pytest.mark.parametrize("option", ["pass_through_build_failures", "require_full_compilation"])
def test_a_build_failure_can_be_an_error(broken_sin, option):
    with pytest.raises(RefCompilerError, match=r"(?i)bool"):
        refcompiler.compile(Function(around_tanh), inputs=[X], min_block_size=1, **{option: True})


def test_require_full_compilation_names_each_obstacle():
    with pytest.raises(
        RefCompilerError, match=r"aten.tanh.default \(.*test_compile.py:\d+\): listed in"
    ):
        build(Direct(), X, torch_executed_ops=[aten.tanh], require_full_compilation=True)


class Direct(nn.Module):
    def forward(self, x):
        return (x.sin() * 2).tanh() + 1


def test_a_dry_run_reports_without_tensorrt(monkeypatch, capsys):
    monkeypatch.setattr(library, "load", None)
    compiled = build(Direct(), X, torch_executed_ops=[aten.tanh], dryrun=True)
    assert "3 of 4 ops run in 2 TensorRT segments" in capsys.readouterr().out
    assert torch.equal(compiled(X), Direct()(X))
    assert "executor=pytorch" in repr(compiled)


def test_explain_gives_the_executor_and_each_reason():
    report = refcompiler.explain(build(conv_net(), X, torch_executed_modules=["2"]))
    assert "Executor: simulator, on cpu" in report
    assert "1 x aten.convolution.default" in report
    assert "aten.relu.default (2" in report
    assert "inside a module listed in torch_executed_modules" in report
    with pytest.raises(RefCompilerError, match="explain takes what"):
        refcompiler.explain(conv_net())


def test_an_excluded_module_that_is_not_there_warns():
    with pytest.warns(RefCompilerWarning, match="torch_executed_modules.*'torch.nn.Typo'"):
        build(conv_net(), X, torch_executed_modules=["torch.nn.Typo", nn.ReLU])


def test_the_simulator_warns_once(monkeypatch):
    monkeypatch.setattr(build_pool, "_warned_of_simulator", False)
    with pytest.warns(RefCompilerWarning, match="CPU simulator") as caught:
        modules = [build(torch.neg, Input((2,)), device="cpu") for _ in range(2)]
    assert len(caught) == 1
    assert "executor=simulator" in repr(modules[1])


def test_the_simulator_shows_a_wrong_converter(monkeypatch):
    monkeypatch.setitem(
        registry.CONVERTERS, aten.sin.default, registry.CONVERTERS[aten.cos.default]
    )
    torch.testing.assert_close(build(torch.sin, X)(X), X.cos())


def test_a_compiled_module_cannot_be_converted():
    compiled = build(conv_net(), X)
    assert compiled.eval().to("cpu").float() is compiled
    with pytest.raises(RefCompilerError, match=r"cannot be converted to torch\.float16"):
        compiled.half()


def test_a_model_made_and_compiled_under_inference_mode():
    with torch.inference_mode():
        model, x = conv_net(), X + 1
        compiled = build(model, x)
        assert_close_at_tf32(compiled(x), model(x))
    assert_close_at_tf32(compiled(X), model(X))


def test_a_graph_moves_to_another_device_with_its_weights_and_factories():
    model = nn.Sequential(conv_net(), Function(lambda x: x + torch.ones(6, device=x.device)))
    exported, cpu, meta = torch.export.export(model, (X,)), X.device, torch.device("meta")
    graph = flatten(graphs.from_module(exported.module()), cpu)
    move(graph, cpu, meta)
    assert {x.device for x in graphs.tensors_in(graphs.value(list(graph.nodes)))} == {meta}
    assert graphs.to_module(graph)(X.to(meta))[0].device == meta
    assert {weight.device for weight in exported.state_dict.values()} == {cpu}
