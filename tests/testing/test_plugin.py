"""The plugin as a user meets it: pytest in a process of its own, on a small suite."""

import json
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from xml.etree import ElementTree

import pytest

from refcompiler.testing.results import merging

from ..models import needs_gpu
from .test_isolation import survivors

BACKEND = """
import ctypes, os, pathlib, re, torch

def backend(gm, example_inputs):
    size = len(example_inputs[0])
    print("compiling size", size)
    if size == 2:
        ctypes.string_at(0)
    if size == 3:
        pathlib.Path("pid").write_text(str(os.getpid()))
        pathlib.Path("hanging").touch()
        re.match("(a+)+$", "a" * 60 + "b")  # never ends, and never releases the GIL
    if size == 4:
        torch.empty(1 << 60, dtype=torch.uint8)
    if size == 5:
        return lambda x: (x.cos(),)
    if size == 8:
        raise ValueError("\\x1b[31m<bell> \\x07\\x00\\ud800")
    if size == 7:
        return lambda x: (x[torch.full((7,), 99, device=x.device)],)
    return gm.forward
"""

SUITE = """
import torch
from refcompiler.testing.cases import Cases, Random

cases = Cases("t")
for name, size in {names!r}.items():
    cases.add(name, torch.sin, Random(size), tier="full" if name == "slow" else "quick")
"""


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["refcompiler.testing.plugin"]')
    (tmp_path / "faulty.py").write_text(BACKEND)

    def start(names, *options, device="cpu"):
        (tmp_path / "test_suite.py").write_text(SUITE.format(names=names))
        fixed = [
            "--backend",
            "faulty:backend",
            "--device",
            device,
            "--report-json",
            "out/report.json",
        ]
        command = [sys.executable, "-m", "pytest", *fixed, *options]
        return subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return start


def report_in(folder):
    report = json.loads((folder / "out" / "report.json").read_text())
    return report, {case["id"][2:]: case["outcome"] for case in report["cases"]}


def test_a_crash_a_hang_or_no_memory_costs_one_case(suite, tmp_path):
    names = {"segfault": 2, "wrong": 5, "hang": 3, "memory": 4, "after": 6, "slow": 6}
    run = suite(names, "--case-timeout", "15")
    output = run.communicate()[0]
    report, outcomes = report_in(tmp_path)
    assert outcomes == {
        "segfault": "crashed",
        "wrong": "wrong",
        "hang": "timeout",
        "memory": "crashed",
        "after": "passed",
    }
    assert (run.returncode, report["schema"], report["complete"]) == (1, 1, True)
    assert (report["backend"], report["environment"]["device"]) == ("faulty:backend", "cpu")
    for text in (
        "SIGSEGV",
        "compiling size 2",
        "executor: faulty:backend",
        "expected a torch.float32 tensor of shape (5,) on cpu",
        "actual   a torch.float32 tensor of shape (5,) on cpu",
        "worst element [",
        ", bound ",
        "Rerun: pytest test_suite.py::t/wrong --backend faulty:backend",
    ):
        assert text in output


def test_expectations_under_xdist(suite, tmp_path):
    (tmp_path / "known.txt").write_text("t/wrong wrong uses cos\nt/mended error was broken\n")
    run = suite(
        {"wrong": 5, "mended": 6, "slow": 6},
        "--expectations",
        "known.txt",
        "-n",
        "2",
        "--tier",
        "full",
    )
    output = run.communicate()[0]
    assert report_in(tmp_path)[0]["complete"]
    assert report_in(tmp_path)[1] == {"wrong": "wrong", "mended": "passed", "slow": "passed"}
    assert "passed, but error was expected (was broken)" in output
    assert "1 failed, 1 passed, 1 xfailed" in output


def test_junit_xml_and_the_reports_header(suite, tmp_path):
    options = ["-n", "1", "--junitxml=junit.xml", "--label", "v2", "-k", "not other"]
    output = suite({"wrong": 5, "raises": 8, "fine": 6, "other": 6}, *options).communicate()[0]
    tests = {x.get("name"): x for x in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")}
    assert {name: x.get("classname") for name, x in tests.items()} == dict.fromkeys(
        ["t/wrong", "t/raises", "t/fine"], "test_suite"
    )
    assert {x.get("name"): x.get("value") for x in tests["t/wrong"].iter("property")} == {
        "outcome": "wrong",
        "requirements": "1.1",
        "violates": "1.1",
        "kind": "value",
        "severity": "critical",
        "stage": "first call",
    }
    headline = "wrong: a critical value fault at first call, violates 1.1 (Values agree with"
    assert headline in tests["t/wrong"].find("failure").get("message") and headline in output
    assert r"ValueError: <bell> \x07\x00\ud800" in tests["t/raises"].find("failure").text
    assert "Likely causes of 2 failures" in output and "Correctness: core 33.3% (1/3)" in output

    report = merging.read(tmp_path / "out" / "report.json")
    assert report["selected_by"] == {"paths": ["."], "--tier": ["standard"], "-k": ["not other"]}
    age = datetime.now(timezone.utc) - datetime.fromisoformat(report["date"])
    assert report["label"] == "v2" and 0 <= age.total_seconds() < 600


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_an_interrupted_run_leaves_a_valid_report_and_no_worker(suite, tmp_path, how):
    # A shell starts a background job with SIGINT ignored, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = suite({"first": 6, "hang": 3, "never": 6})
    while not (tmp_path / "hanging").exists():
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.1)
    run.send_signal(getattr(signal, how))
    run.communicate()
    report, outcomes = report_in(tmp_path)
    assert survivors([int((tmp_path / "pid").read_text())]) == []
    assert (report["complete"], outcomes) == (False, {"first": "passed"})


HOOK = """
pytest_plugins = ["refcompiler.testing.plugin"]

def pytest_runtest_setup(item):
    import os, pytest
    if item.name == "t/fails":
        raise OSError("no disk")
    if item.name == "t/dies":
        os._exit(1)
    pytest.skip("not today")
"""


def test_a_case_that_never_reaches_the_worker_is_reported(suite, tmp_path):
    (tmp_path / "conftest.py").write_text(HOOK)
    suite({"fails": 6, "skips": 6}).communicate()
    report, outcomes = report_in(tmp_path)
    assert (report["complete"], outcomes) == (True, {"fails": "error", "skips": "skipped"})


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["dies", "file"])
def test_a_run_that_lost_a_case_is_incomplete(suite, tmp_path, lost):
    (tmp_path / "conftest.py").write_text(HOOK)
    (tmp_path / "test_more.py").write_text("import missing" * (lost == "file"))
    suite({lost: 6, "skips": 6}, "-n", "1").communicate()
    report, outcomes = report_in(tmp_path)
    assert (report["complete"], outcomes["skips"]) == (False, "skipped")


@pytest.mark.slow
def test_shards_complete_each_other_only_if_they_select_the_same_cases(suite, tmp_path):
    (tmp_path / "conftest.py").write_text(HOOK)

    def shard(*options):
        suite(dict.fromkeys("abcdefgh", 6), "--shard", *options).communicate()
        assert report_in(tmp_path)[0]["complete"]
        return report_in(tmp_path)[0]

    first = shard("1/2", "-k", "not t/a", "-n", "1")
    same = ["2/2", "test_suite.py", "--deselect", "test_suite.py::t/a"]
    for options, complete in (same, True), (["2/2"], False), ([*same, "--all-frontends"], False):
        assert merging.merge([first, shard(*options)])["complete"] is complete


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--backend", "nope"],
            "unknown backend 'nope'; give module:attribute, or one of: aot_eager",
        ),
        (["--shard", "0/2"], "--shard: the shard '0/2' is not like 2/4"),
        (["--device", "cuda:99"], "--device cuda:99: PyTorch sees"),
        (["--expectations", "missing.txt"], "missing.txt: [Errno 2] No such file"),
    ],
)
def test_a_bad_option_is_a_usage_error(suite, options, message):
    run = suite({"first": 6}, *options)
    assert message in run.communicate()[0]
    assert run.returncode == pytest.ExitCode.USAGE_ERROR


def test_training_cases_run_only_if_asked_for_or_claimed(suite, tmp_path):
    (tmp_path / "test_more.py").write_text(
        SUITE.format(names={}) + "cases.add('trains', torch.sin, Random(6), training=True)"
    )
    for options, count in ([], 1), (["--training"], 2), (["--backend", "eager"], 2):
        output = suite({"first": 6}, "--collect-only", "-q", *options).communicate()[0]
        assert output.count("::t/") == count, output


@needs_gpu
def test_a_poisoned_cuda_context_does_not_fail_later_cases(suite, tmp_path):
    suite({"poison": 7, "after": 6}, device="cuda").communicate()
    assert report_in(tmp_path)[1] == {"poison": "crashed", "after": "passed"}


@pytest.mark.slow
def test_shards_update_one_file_and_merge(suite, tmp_path):
    names = {"wrong": 5, "mended": 6, "a": 6, "b": 6, "slow": 6}
    known = tmp_path / "expectations" / "faulty.backend.txt"
    known.parent.mkdir()
    known.write_text("# Mine\nt/mended error was broken\nt/slow error kept\nt/gone wrong stale\n")
    output = suite(names, "-k", "t/a").communicate()[0]
    assert "faulty.backend.txt, line 4: stale, no case is t/gone" in output
    assert report_in(tmp_path)[0]["stale"] == ["t/gone"]

    parts = []
    for index in (1, 2):
        run = suite(names, "--shard", f"{index}/2", "--update-expectations")
        assert "Updated" in run.communicate()[0] and run.returncode == 0
        parts.append(report_in(tmp_path))
    assert sorted(name for _, outcomes in parts for name in outcomes) == [
        "a",
        "b",
        "mended",
        "wrong",
    ]
    assert known.read_text() == (
        "# Mine\nt/slow error kept\nt/wrong wrong [device=cpu] output is too far from float64\n"
    )
    assert merging.merge([report for report, _ in parts])["complete"]


ADAPTER = """
import ctypes, subprocess, sys
from refcompiler.testing.adapters import Adapter, Compiled

class Mine(Adapter):
    def configure(self, options):
        self.backend_options = options

    def compile(self, request):
        def run(x):
            if len(x) == self.backend_options["crash"]:
                ctypes.string_at(0)
            if len(x) == 3:  # a compiler of its own that never ends
                subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])
            return request.module(x)
        return Compiled(run)
"""


@pytest.mark.slow
def test_an_installed_adapter_with_options_is_isolated_too(suite, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTER)
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[refcompiler.adapters]\nmine = mine:Mine\n")
    options = ["--backend", "mine", "--backend-option", "crash=2", "--case-timeout", "10"]
    output = suite({"segfault": 2, "hang": 3, "after": 6}, *options).communicate()[0]
    report, outcomes = report_in(tmp_path)
    assert outcomes == {"segfault": "crashed", "hang": "timeout", "after": "passed"}
    assert (report["backend"], report["backend_options"]) == ("mine", ["crash=2"])
    assert report["unobserved"] == ["calls", "fallbacks", "segments"]
    assert "Not observable, and so not checked: whether the backend was called" in output
    assert "shrink test_suite.py::t/hang --backend mine --backend-option crash=2" in output
