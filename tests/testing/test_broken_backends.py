"""The standard tier catches every broken backend, and accuses no right one."""

import functools
import json
import subprocess
import sys

import pytest
import torch

from refcompiler.testing import adapters
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner import catalog
from refcompiler.testing.worker import run_job

from ..broken_backends import CAUGHT_BY

# These two give no wrong value: the code that follows them fails.
RAISE = {"outputs_made_contiguous", "one_compilation_for_each_shape"}


@functools.cache
def standard_tier():
    entries = catalog.entries_in(catalog.suite_folder())
    return {entry.id: entry for entry in entries if entry.tier != "full"}


def run(backend, case_id):
    return run_job(standard_tier()[case_id].job, adapters.load(backend), torch.device("cpu"))


@pytest.mark.parametrize("name", CAUGHT_BY)
def test_a_broken_backend_is_caught(name):
    result = run(f"tests.broken_backends:{name}", CAUGHT_BY[name])
    assert result.outcome is (Outcome.ERROR if name in RAISE else Outcome.WRONG), result.message


@pytest.mark.parametrize("case_id", ["segments/fast/chain", "operators/add/float32"])
def test_a_true_account_of_segments_passes(case_id):
    assert run("tests.broken_backends:Partitioning", case_id).outcome is Outcome.PASSED


@pytest.mark.parametrize("shard", ["1/2", "2/2"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_right_backend_gets_no_wrong(backend, shard, tmp_path):
    report = tmp_path / "report.json"
    options = ["--backend", backend, "--device", "cpu", "--shard", shard, "--report-json", report]
    command = [sys.executable, "-m", "pytest", catalog.suite_folder(), "-q", *options]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    content = json.loads(report.read_text())
    assert [case for case in content["cases"] if case["outcome"] == "wrong"] == []
    assert content["complete"] and content["totals"]["passed"] > 1000, output
    assert all(case["as_expected"] for case in content["cases"]), output
