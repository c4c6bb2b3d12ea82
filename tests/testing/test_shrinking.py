"""`refcompiler shrink` and `refcompiler fuzz`, and the scripts that they write."""

import ast
import ctypes
import re
import runpy
from pathlib import Path

import pytest
import torch

from refcompiler import cli
from refcompiler.testing import adapters
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.outcomes import Outcome, Refused, Result
from refcompiler.testing.runner import execution
from refcompiler.testing.runner.target import Target
from refcompiler.testing.shrinking import commands, random_graphs, scripts

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def segfaults_on_abs(gm, example_inputs):
    return ctypes.string_at(0) if "abs" in gm.code else gm.forward


def refuses_sin_and_negates_sinh(gm, example_inputs):
    targets = [getattr(node.target, "__name__", node.target) for node in gm.graph.nodes]
    if "sin" in targets:
        raise Refused("no sin")
    return (lambda *args: [-x for x in gm(*args)]) if "sinh" in targets else gm.forward


def steps_of(script):
    nodes = ast.walk(ast.parse(script.read_text()))
    forward = next(x for x in nodes if getattr(x, "name", "") == "forward")
    return [ast.unparse(x.value) for x in forward.body[:-1] if "self." not in ast.unparse(x)]


def shrink(case_id, backend, script, capsys):
    arguments = [case_id, "--backend", backend, "--device", "cpu", "-o", str(script)]
    assert cli.main(["shrink", *arguments]) == 0
    assert "passes by itself" not in capsys.readouterr().out
    assert "refcompiler" not in script.read_text()


def run_with_eager(script):
    mended = re.sub(r"pkgutil.resolve_name\(.*?\)", "'eager'", script.read_text())
    script.write_text(mended)
    runpy.run_path(str(script), run_name="__main__")


def test_a_fault_in_a_case_that_is_refused_as_a_whole_shrinks(tmp_path, capsys):
    script = tmp_path / "script.py"
    backend = "tests.testing.test_shrinking:refuses_sin_and_negates_sinh"
    shrink("sweeps/from-sin/special", backend, script, capsys)
    assert ["sinh" in step for step in steps_of(script)] == [True]


def test_a_model_shrinks_to_the_faulty_op(tmp_path, capsys):
    script = tmp_path / "script.py"
    shrink("models/bert/static/float32", "tests.broken_backends:gelu_by_tanh", script, capsys)
    assert steps_of(script) == ["torch._C._nn.gelu(x0, approximate='none')"]
    assert [args[0].numel() for args in runpy.run_path(str(script))["calls"]()] == [1]
    run_with_eager(script)


def test_a_fault_that_needs_two_shapes_keeps_two_calls(tmp_path, capsys):
    script = tmp_path / "script.py"
    shrink("dynamic/size-as-factor/float32", "tests.broken_backends:baked_in_shape", script, capsys)
    assert len(runpy.run_path(str(script))["calls"]()) == 2
    run_with_eager(script)


@pytest.mark.slow
def test_a_crash_shrinks(tmp_path, capsys):
    script = tmp_path / "script.py"
    shrink("arguments/addcmul", f"{__name__}:segfaults_on_abs", script, capsys)
    assert steps_of(script) == ["x0.abs()"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["operators/add/float23"], "try operators/add/float32"),
        (["missing.py::a"], "there is no file missing.py"),
        (["calls/many_calls"], "no one graph to shrink"),
        (["operators/add/float32", "-o", "run.py"], "run.py exists, and is not a reproducer"),
        (["operators/add/float32"], "nothing to shrink: the outcome is passed"),
    ],
)
def test_what_cannot_be_shrunk(arguments, message, capsys):
    assert cli.main(["shrink", *arguments, "--backend", "eager"]) == 2
    assert message in capsys.readouterr().err


def test_fuzzing_finds_a_fault_and_shrinks_it(tmp_path, capsys):
    backend = ["--backend", "tests.broken_backends:ignored_alpha", "--device", "cpu"]
    graphs = (random_graphs.generate(seed, CPU, [*commands._FUZZED_DTYPES]) for seed in range(99))
    first = next(n for n, x in enumerate(graphs) if "alpha" in x.steps[-1].expression)
    seeds = ["--seed", str(first), "--graphs", "4"]
    assert cli.main(["fuzz", *backend, *seeds, "-o", str(tmp_path)]) == 1
    assert re.search(r"4 graphs: \d passed, \d wrong", capsys.readouterr().out)
    found = [steps_of(script) for script in tmp_path.glob("seed_*.py")]
    assert found and all(len(steps) == 1 and "alpha" in steps[0] for steps in found)


def test_a_right_backend_passes_the_random_graphs(tmp_path):
    """Decomposed ops round otherwise than eager's do."""
    target = Target.choose("aot_eager_decomp_partition", "cpu", [])
    setting = scripts.Setting(target, adapters.TORCH_COMPILE, {}, "a test")
    for seed in range(40):
        dtypes = [torch.float32, torch.float16, torch.int32]
        scripts.write(tmp_path / "s.py", random_graphs.generate(seed, CPU, dtypes), setting)
        result = execution.run_case(scripts.case_in(tmp_path / "s.py"), target.adapter, CPU)
        assert result == Result(Outcome.PASSED), seed


@pytest.mark.parametrize("frontend", adapters.load("refcompiler").doors)
def test_a_script_runs_through_each_frontend_and_keeps_text_as_text(frontend, tmp_path, capsys):
    text = "'''\"\"\"\nraise SystemExit(1)\r1/0\x0c\x00{oops}\ud800"
    options = {"torch_executed_ops": {torch.ops.aten.sin.default}}
    setting = scripts.Setting(Target.choose("refcompiler", "cpu", []), frontend, options, text)
    program = random_graphs.generate(1, CPU, [torch.float32])
    scripts.write(tmp_path / "s.py", program, setting, Result(Outcome.WRONG, text))
    runpy.run_path(str(tmp_path / "s.py"), run_name="__main__")
    assert "The backend agrees with eager." in capsys.readouterr().out


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([float("nan"), -float("inf"), -0.0, 1e-45]),
        torch.arange(24).view(4, 6)[1:, ::2].T + 0,
        torch.arange(24).view(4, 6)[1:, ::2],
        torch.tensor(1.1).bfloat16().expand(2, 3),
        torch.empty(0, 3, dtype=torch.bool),
    ],
)
def test_a_tensor_survives_being_written(tensor):
    read = eval(literal(tensor), {"torch": torch, "DEVICE": "cpu"})
    torch.testing.assert_close(read, tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert read.storage_offset() == tensor.storage_offset()


def test_shrinking_keeps_the_kind_of_fault(tmp_path):
    """Without its op, the graph would still be `wrong`: this backend copies what eager returns."""
    target = Target.choose("tests.team:CopiesOut", "cpu", [])
    commands.shrink_case("operators/add-alpha/float32", target, tmp_path / "small.py", 60, 120)
    body = (tmp_path / "small.py").read_text().partition("class Model")[2]
    assert "alpha=" in body.partition("def calls")[0]
