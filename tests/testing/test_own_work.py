"""A team's own cases, models and workloads, by the commands of docs/own-work.md."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refcompiler import cli

PAGE = (Path(__file__).parents[2] / "docs/own-work.md").read_text()
CHECK, CONFORMANCE, PYTEST, BENCH = re.findall(r"^(?:refcompiler|pytest) .*", PAGE, re.MULTILINE)

# Each fails in eager unless it gets the helper that lies beside it.
SAME_NAME = """
import torch
from refcompiler.testing import Cases, Random
{}
from on_path import SHIFT

def model(x):
    return torch.cos(x.view(helper.size())) + SHIFT

cases = Cases("{}")
cases.add("cos", model, Random({}))
"""
HELPER = "SIZE = {}\ndef size(): return SIZE"
FAULTY = """
import torch

def backend(gm, example_inputs):
    for node in gm.graph.find_nodes(op="call_function", target=torch.nn.functional.gelu):
        node.kwargs = {"approximate": "tanh"}
    gm.recompile()
    return gm.forward

def stale(gm, example_inputs):
    first = gm(*[int(x) if isinstance(x, torch.SymInt) else x for x in example_inputs])
    return lambda *_: [y.clone() for y in first]

def refuses(gm, example_inputs):
    from refcompiler.testing import Refused
    raise Refused("no")
"""
FILES = {
    **{name: code for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL)},
    "faulty.py": FAULTY,
    "lib/on_path.py": "SHIFT = 1",
    "own/a/conftest.py": "import sys\nsys.path.append(__file__.split('own/a')[0] + 'lib')",
    "own/a/helper.py": HELPER.format(2),
    "own/a/test_same.py": SAME_NAME.format("import helper", "a", 2),
    "own/b/helper.py": HELPER.format(3),
    "own/b/test_same.py": SAME_NAME.format("import helper", "b", 3),
    **{f"own/{x}/pkg/__init__.py": "" for x in "cd"},
    "own/c/pkg/helper.py": HELPER.format(4),
    "own/c/pkg/test_same.py": SAME_NAME.format("from . import helper", "c", 4),
    "own/d/pkg/helper.py": HELPER.format(5),
    "own/d/pkg/test_same.py": SAME_NAME.format("from . import helper", "d", 5),
}
MINE = ["mine/gelu", "mine/linear", "mine/update"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which would turn timing off
    write(tmp_path, FILES)
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(folder, line, code):
    # Plugins that happen to be installed take seconds to load.
    plugins = {"PYTEST_PLUGINS": "xdist.plugin,pytest_benchmark.plugin"}
    done = subprocess.run(
        [sys.executable, "-m", *shlex.split(line), "--device", "cpu"],
        cwd=folder,
        env={**os.environ, **plugins, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def outcomes(path):
    return {case["id"]: case["outcome"] for case in json.loads(path.read_text())["cases"]}


def test_a_folder_of_cases_runs_with_its_expectations(project):
    known = "mine/gelu wrong approximates\nb/cos wrong was fixed\nc/cos passed fine\ngone wrong x"
    write(project, {"own/expectations/faulty.backend.txt": known})
    write(project, {"pytest.ini": "[pytest]\naddopts = --no-such-option"})
    options = "--backend faulty:backend --report-json out.json -k 'not c/cos'"
    output = run(project, f"{CONFORMANCE} {options}", 1)
    passed = dict.fromkeys([*MINE, "a/cos", "b/cos", "d/cos"], "passed")
    assert outcomes(project / "out.json") == {**passed, "mine/gelu": "wrong"}
    assert re.findall(r"^FAILED (\S+)", output, re.MULTILINE) == ["own/b/test_same.py::b/cos"]
    assert re.findall(r"stale, no case is (\S+)", output) == ["gone"]
    assert "During handling" not in output


@pytest.mark.parametrize(
    "options",
    ["--import-mode=importlib", pytest.param("--import-mode=append -n 1", marks=pytest.mark.slow)],
)
def test_plain_pytest_runs_them_from_another_folder(project, options):
    files = {"pytest.ini": "[pytest]\npythonpath = lib", "elsewhere/empty": ""}
    if "importlib" in options:  # in which a file reaches those beside it by relative imports
        for name, size in (("a", 2), ("b", 3)):
            files[f"own/{name}/test_same.py"] = SAME_NAME.format("from . import helper", name, size)
    (project / "own/a/conftest.py").unlink()  # pytest.ini does its job here
    write(project, files)
    line = PYTEST.replace(" own ", " ../own ")
    run(project / "elsewhere", f"{line} {options} --report-json out.json", 0)
    expected = [*MINE, "a/cos", "b/cos", "c/cos", "d/cos"]
    assert outcomes(project / "elsewhere/out.json") == dict.fromkeys(expected, "passed")


@pytest.fixture
def inside(project, monkeypatch):
    """For a pytest in this process, which saves seconds where no case runs."""
    write(project, {"test_other.py": "def test_other(): pass"})
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("test_other", "test_mine", "models"):
        sys.modules.pop(name, None)


def test_pytest_without_the_plugin_fails_on_cases(inside, capsys):
    assert pytest.main(["test_other.py", "own/test_mine.py"]) == 1
    output = capsys.readouterr().out
    assert "2 failed, 1 passed" in output and "-p refcompiler.testing.plugin" in output
    assert "AttributeError" not in output


@pytest.mark.slow
def test_two_cases_of_one_id_are_refused(project):
    write(project, {"own/test_twin.py": FILES["own/test_mine.py"]})
    assert "test_mine.py also has a case mine/gelu" in run(project, CONFORMANCE, 2)


@pytest.mark.slow
def test_an_own_case_shrinks(project):
    [line] = re.findall(r"`(refcompiler shrink .*?)`", PAGE)
    run(project, f"{line} --backend faulty:backend", 0)
    assert "gelu" in (project / "reproducer.py").read_text()


def save_program(project):
    model, args = runpy.run_path(project / "models.py")["make"]()
    ranges = [{0: torch.export.Dim("batch", max=5)}]
    program = torch.export.export(model, args, dynamic_shapes=ranges)
    torch.export.save(program, project / "model.pt2")


def test_check_takes_a_factory_and_a_pt2(project):
    save_program(project)
    write(project, {"conftest.py": "pytest_plugins = ['refcompiler.testing.plugin']"})
    run(project, CHECK, 0)
    names = ["model/models.make", "model/model.pt2", "model/model.pt2/dynamic"]
    assert outcomes(project / "models.json") == dict.fromkeys(names, "passed")


@pytest.mark.slow
def test_check_fails_a_backend_that_repeats_its_first_result(project):
    output = run(project, "refcompiler check models.py:make --backend faulty:stale", 1)
    assert "call 2: output" in output
    rerun = re.search(r"^Rerun: (.*)", output, re.MULTILINE)[1]
    assert "1 failed" in run(project, rerun, 1)


@pytest.mark.slow
def test_a_check_in_which_all_is_skipped_fails(project):
    adapter = "from refcompiler.testing import Adapter\nclass Narrow(Adapter): dtypes = ()"
    write(project, {"narrow.py": adapter})
    output = run(project, "refcompiler check models:make --backend narrow:Narrow", 5)
    assert "Nothing was checked" in output


def test_bench_times_a_model_and_a_folder(project):
    run(project, f"{BENCH} --bench-compile-once -k 'models.make or gelu or update'", 0)
    [path] = project.glob(".benchmarks/*/*/*.json")
    timed = json.loads(path.read_text())["benchmarks"]
    assert {(x["group"], x["extra_info"]["contestant"]) for x in timed} == {
        (workload, variant)
        for workload in ("model/models.make", "mine/gelu")
        for variant in ("pytorch", "aot_eager")
    }


@pytest.mark.slow
def test_each_model_is_gated_against_its_own_runs(project):
    save_program(project)
    line = "refcompiler bench --backend aot_eager --bench-compile-once --bench-gate 15"
    run(project, f"{line} model.pt2", 0)
    [path] = project.glob(".benchmarks/*/*/*.json")
    path.write_text(re.sub(r'"ratio": [\d.]+', '"ratio": 1e-9', path.read_text()))
    assert "nothing was compared" in run(project, f"{line} models:make", 0)
    failures = run(project, f"{line} model.pt2", 1).partition("The gate of 15% failed:")[2]
    assert "model.pt2/dynamic/max-aot_eager: 0.000 ->" in failures and "vanished" not in failures
    assert "other workloads" in run(project, f"{line} models:make --benchmark-compare={path}", 4)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("test_other.py", 5, "Nothing was timed"),
        ("test_other.py --benchmark-disable", 0, "1 passed"),
        ("models:make --collect-only", 0, "models.make-pytorch"),
    ],
)
def test_a_bench_run_that_times_nothing_fails(inside, capsys, arguments, code, message):
    assert cli.main(["bench", "--backend", "eager", *arguments.split()]) == code
    assert message in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-k gelu --backend faulty:refuses", "The backend was not timed"),
        ("-k gelu-pytorch -n 1", "-n turns timing off"),
    ],
)
def test_a_bench_run_that_does_not_time_the_backend_fails(project, options, message):
    assert message in run(project, f"refcompiler bench own/test_mine.py {options}", 5)
