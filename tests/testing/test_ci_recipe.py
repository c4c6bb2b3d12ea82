"""The commands of docs/ci.md, run as written on a few cases."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BACKEND = """
import os, torch

def my_backend(gm, example_inputs):
    if any(node.target is torch.tanh for node in gm.graph.nodes):
        return lambda *args: [eval(os.environ["FAULT"], {"x": x}) for x in gm(*args)]
    return gm.forward
"""
CASES = """
import torch
from refcompiler.testing.cases import Cases, Random

cases = Cases("t")
cases.add("sin", torch.sin, Random(4), tier="quick")
cases.add("tanh", torch.tanh, Random(4), tier="quick")
cases.add("chain", lambda x: torch.tanh(x.sin()), Random(4), tier="quick")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_from_nothing_to_a_gate_and_a_diff(tmp_path):
    (tmp_path / "mypkg.py").write_text(BACKEND)
    (tmp_path / "test_few.py").write_text(CASES)
    record, gate = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)

    def run(script, fault):
        program = f'refcompiler() {{ "{sys.executable}" -m refcompiler "$@"; }}\n'
        script = program + script.replace("-n auto", "test_few.py --device cpu")
        environment = {**os.environ, "FAULT": fault}
        return subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment).returncode

    assert run(record, "x + 1") == 0
    assert run(gate, "x + 1") == 0
    # Both cases are still `wrong`, so only the diff sees that they got worse.
    assert run(gate, "x[1:]") == 1
    diff = (tmp_path / "results" / "diff.md").read_text()
    assert "2 cases regressed" in diff and "| 2 | `aten.tanh` |" in diff
    assert 'failures="0"' in (tmp_path / "results" / "junit.xml").read_text()
    assert (tmp_path / "results" / "scoreboard.html").exists()
