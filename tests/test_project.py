"""The layering of the code, and the examples."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_layer_imports_only_those_below_it():
    # In a process of its own, since it disables every logger that exists.
    script = "import importlinter.cli as cli; exit(cli.lint_imports(no_cache=True))"
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, "0 broken" in run.stdout) == (0, True), run.stdout + run.stderr


def test_the_wheel_lists_every_package():
    listed = re.search(r"^packages = (\[.*?\])", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    inits = [
        x
        for top in ("refcompiler", "conformance", "bench")
        for x in ROOT.glob(f"{top}/**/__init__.py")
    ]
    found = {".".join(x.parent.relative_to(ROOT).parts) for x in inits}
    installed = {x if x.startswith("refcompiler") else f"refcompiler.{x}" for x in found}
    assert set(ast.literal_eval(listed[1])) == installed


def test_the_suites_import_only_the_harness():
    imported = set()
    for path in [*ROOT.glob("conformance/**/*.py"), *ROOT.glob("bench/test_*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    ours = {name for name in imported if name.startswith(("refcompiler", "tensorrt"))}
    assert "refcompiler.testing.cases" in ours
    assert {name for name in ours if not name.startswith("refcompiler.testing")} == set()


def test_another_backend_is_validated_without_tensorrt(tmp_path):
    (tmp_path / "tensorrt_rtx.py").write_text("raise ImportError('not installed')")

    def run(backend):
        case = ROOT / "conformance/ops" / "test_operators.py::operators/add/float32"
        command = [
            sys.executable,
            "-m",
            "pytest",
            str(case),
            "--backend",
            backend,
            "--device",
            "cpu",
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "1 passed" in run("aot_eager").stdout
    assert "pip install 'tensorrt-rtx" in run("refcompiler").stderr


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(example):
    """Each example checks its own results."""
    if "iree" in example.stem:
        pytest.importorskip("iree.compiler")
    run = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert ("IREE agrees" if "iree" in example.stem else "TensorRT segment") in run.stdout
