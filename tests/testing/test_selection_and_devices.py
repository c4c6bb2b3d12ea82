"""Whole runs: choosing cases by op, and testing a device that has no kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.plugin import ops
from refcompiler.testing.runner import devices
from refcompiler.testing.runner.execution import outcome_of
from refcompiler.testing.runner.target import Target

ROOT = Path(__file__).parents[2]
FILES = ["conformance/ops/test_layers.py", "conformance/ops/test_operators.py"]


def run(folder, *arguments):
    report = folder / "report.json"
    command = [sys.executable, "-m", "pytest", *FILES, "-o", f"cache_dir={folder}", *arguments]
    done = subprocess.run([*command, f"--report-json={report}"], cwd=ROOT, capture_output=True)
    assert report.exists(), done.stdout + done.stderr
    return json.loads(report.read_text())


def test_op_selects_by_what_a_case_calls_and_by_what_that_runs(tmp_path):
    chosen = "--op", "aten.convolution", "--op", "torch.ops.aten.linear.default"
    report = run(tmp_path, "--tier=quick", "--backend=eager", *chosen)
    found = [case["id"] for case in report["cases"]]
    assert found == ["layers/conv2d-norm/float16", "layers/linear/float16"]
    [cached] = (tmp_path / "d" / "refcompiler-ops").glob("*.json")
    assert "aten.gelu" in json.loads(cached.read_text())["operators/gelu/float32"]


def test_an_op_that_no_case_runs_names_the_tier():
    chosen = "--tier=quick", "--backend=eager", "--op=cummax", "-k=gelu", "-pno:cacheprovider"
    command = [sys.executable, "-m", "pytest", *FILES, *chosen]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "No selected case of the quick tier runs that op." in done.stdout


def test_an_ops_spellings():
    assert {ops._parsed(x) for x in ("add", "aten::add_", "aten.add.Tensor")} == {"aten.add"}
    with pytest.raises(pytest.UsageError, match=r"no such op; try aten\.convolution"):
        ops._parsed("aten.convolutoin")


def test_a_device_with_no_kernels_and_no_float64(tmp_path):
    report = run(tmp_path, "--tier=quick", "--backend=tests.accelerator:Chip")
    assert report["environment"]["device"] == "chip"
    others = {x["id"]: x["outcome"] for x in report["cases"] if x["outcome"] != "passed"}
    assert others == {
        "operators/gelu/float32": "wrong",
        "operators/nan-and-inf/max_pool/float16": "skipped",
        "layers/attention-bool-mask/float16": "error",  # it makes its mask on the device, in eager
    }
    assert report["totals"]["passed"] > 10


@pytest.mark.parametrize(
    ("device", "enabled", "skips"),
    [("xpu", True, True), ("xpu", False, False), ("cpu", True, False)],
)
def test_the_cpus_autocast_is_a_reference_only_for_the_cpu(device, enabled, skips):
    adapter = Target.choose("eager", "cpu", []).adapter

    def reference():
        with (
            devices.without_foreign_autocast(adapter, torch.device(device)),
            torch.autocast("cpu", enabled=enabled),
        ):
            torch.ones(2, 2) @ torch.ones(2, 2)

    assert (outcome_of(reference).outcome is Outcome.SKIPPED) == skips


def test_moved_weights_keep_their_ties_and_views():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, model.base = model[0].weight, nn.Buffer(torch.ones(2, 3))
    model.column = nn.Buffer(model.base[:, 1])
    devices.move_weights(model, torch.device("meta"))
    assert model[1].weight is model[0].weight
    assert [(x.is_meta, x.requires_grad) for x in model.parameters()] == [(True, True)] * 3
    assert model.column.untyped_storage() is model.base.untyped_storage()
    assert (model.column.stride(), model.column.storage_offset()) == ((3,), 1)


def test_claims_on_the_command_line_reach_the_rerun_command():
    target = Target.choose("eager", "cpu", [], profiles=["aliasing"], cpu_references=True)
    assert target.adapter.claimed_profiles() == ["core", "aliasing", "training"]
    assert {"--profile=aliasing", "--cpu-references"} < set(target.arguments)
