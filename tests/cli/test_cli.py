"""The `refcompiler` command: the suites, `compile`, `explain` and `doctor`."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import cli
from refcompiler.cli import doctor

from ..models import assert_close_at_tf32, build

X = torch.linspace(-2, 2, 16).view(2, 8)


class Interrupted(nn.Linear):
    def forward(self, x):
        y = super().forward(x).abs() + 1
        return y.lgamma() * y


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Interrupted(8, 8)
    torch.export.save(torch.export.export(model, (X,)), "model.pt2")
    return model


def run(line):
    return cli.main(shlex.split(line))


def run_in(folder, line):
    words = [sys.executable, "-m", *shlex.split(line)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)


def test_a_reader_that_has_gone_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "refcompiler", "doctor"]
    with open(writing, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=600)
    assert (ended.returncode, "BrokenPipe" in ended.stderr) == (141, False)


def test_compile_shows_progress_and_writes_a_module(model, capsys):
    assert run("compile model.pt2 -o out.rcm --option min_block_size=1") == 0
    said = capsys.readouterr()
    assert said.out == "Wrote out.rcm: 4 of 5 ops run in 2 TensorRT segments\n"
    assert "building engine 2 of 2" in said.err
    assert_close_at_tf32(refcompiler.load("out.rcm", device="cpu")(X), model(X))


@pytest.mark.parametrize("saved", [False, True])
def test_explain(model, capsys, saved):
    options = "--option min_block_size=1 --option enable_autocast=true"
    if saved:
        run(f"compile model.pt2 -o saved.pt2 {options}")
    source = "saved.pt2 --option device=cpu" if saved else f"model.pt2 {options}"
    assert run(f"explain {source} --picture graph.svg") == 0
    report, line = capsys.readouterr().out, Interrupted.forward.__code__.co_firstlineno + 2
    assert report.count("_run_on_acc_2:") == 1
    assert f"aten.lgamma.default ({__file__}:{line}): " in report
    assert "Autocast: " in report
    page = ElementTree.parse("graph.svg").getroot()
    titles = [text.text for text in page.findall("{*}text[@font-weight='bold']")]
    assert titles == [
        *("inputs: x", "_run_on_acc_0: TensorRT", "_run_on_gpu_1: PyTorch"),
        *("_run_on_acc_2: TensorRT", "outputs"),
    ]
    assert len(page.findall("{*}path")) == 5  # one edge passes the PyTorch segment by


def test_a_name_stays_text_in_the_picture(model):
    name = "<script>&\0"
    refcompiler.save(build(torch.neg, refcompiler.Input((2,), name=name), device="cpu"), "saved")
    assert run("explain saved --option device=cpu --picture graph.svg") == 0
    assert ElementTree.parse("graph.svg").find("{*}text").text == "inputs: <script>&?"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile absent.pt2 -o out", "No such file"),
        ("compile model.pt2 -o model.pt2", "a PyTorch archive; choose another -o"),
        ("compile notes.txt -o out", "not a whole .pt2 file"),
        ("compile weights.pt -o out", "torch.export cannot load weights.pt"),
        ("compile model.pt2 -o out --option min_blok_size=1", "did you mean 'min_block_size'"),
        ("compile model.pt2 -o out --option debug", "--option 'debug': expected key=value"),
        ("explain notes.txt", "refcompiler did not write it"),
        ("explain notes.txt --option debug=true", "debug cannot be changed"),
        ("explain model.pt2 --picture notes.txt", "must end in .svg"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(model, tmp_path, capsys, line, message):
    (tmp_path / "notes.txt").write_text("a few words")
    torch.save(model.state_dict(), "weights.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(line) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--help")
    words = set(capsys.readouterr().out.split())
    assert words >= {"conformance", "bench", "report", "fuzz", "compile", "explain", "doctor"}


def test_the_suite_runs_from_a_folder_with_its_own_settings_and_backend(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "mine.py").write_text("backend = lambda gm, _: lambda *x: [y + 1 for y in gm(*x)]")
    options = "--backend mine:backend --tier quick -k operators/add/float32 --report-json=out.json"
    first = run_in(tmp_path, f"refcompiler conformance {options}")
    assert first.returncode == 1, first.stderr
    assert json.loads((tmp_path / "out.json").read_text())["totals"] == {"wrong": 1}
    [rerun] = {x.removeprefix("Rerun: ") for x in first.stdout.splitlines() if x[:6] == "Rerun:"}
    assert "1 failed in" in run_in(tmp_path, rerun).stdout


@pytest.mark.parametrize(
    ("arguments", "case"),
    [
        ("--ignore mine/test_mine.py", "operators/add/float32"),
        ("-n 2 mine", "test_mine"),
    ],
)
@pytest.mark.slow
def test_only_a_path_that_is_no_options_value_replaces_the_suite(tmp_path, arguments, case):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "test_mine.py").write_text("def test_mine(): pass")
    options = "--backend eager --tier quick -k 'test_mine or operators/add/float32' -rp"
    output = run_in(tmp_path, f"refcompiler conformance {options} {arguments}").stdout
    assert [x.partition("::")[2] for x in output.splitlines() if x[:6] == "PASSED"] == [case]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("compile model.pt2 -o pipe.rcm", 2),
        ("explain model.pt2 --picture pipe.svg", 2),
        ("shrink operators/add/float32 -o pipe.py", 2),
        ("conformance --backend eager --report-json pipe.json", pytest.ExitCode.USAGE_ERROR),
    ],
)
def test_an_output_that_is_no_regular_file_is_refused_and_kept(model, tmp_path, line, code):
    pipe = Path(line.split()[-1])
    os.mkfifo(pipe)
    refused = run_in(tmp_path, f"refcompiler {line}")
    assert refused.returncode == code
    assert f"{pipe} is a device, a pipe or a socket" in refused.stderr
    assert pipe.is_fifo()


@pytest.mark.slow
def test_an_update_of_expectations_leaves_an_installed_suite_alone(tmp_path):
    root, package = Path(__file__).parents[2], tmp_path / "refcompiler"
    shutil.copytree(root / "refcompiler", package)  # as a wheel lays them out
    shutil.copytree(root / "conformance", package / "conformance")
    shipped = package / "conformance" / "expectations"
    before = {path: path.read_bytes() for path in shipped.iterdir()}
    case = "refcompiler/conformance/ops/test_operators.py::operators/add/float32"
    update = "refcompiler conformance --update-expectations --device cpu"

    refused = run_in(tmp_path, f"{update} --backend inductor -n 2 -k operators/add/float32")
    assert refused.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Give --expectations PATH" in refused.stderr
    assert str(shipped / "inductor.txt") in refused.stderr
    refused = run_in(tmp_path, f"{update} --backend eager {case}")
    assert refused.stderr.strip().endswith("a file of your own")

    accepted = run_in(tmp_path, f"{update} --backend eager {case} --expectations known.txt")
    assert accepted.returncode == 0 and (tmp_path / "known.txt").exists()
    assert {path: path.read_bytes() for path in shipped.iterdir()} == before


def test_doctor_tries_a_model(capsys):
    assert run("doctor") == 0
    report = capsys.readouterr().out
    assert f"executor     {'tensorrt' if torch.cuda.is_available() else 'simulator'}" in report
    assert "agreed with PyTorch" in report


HOPPER = doctor.Machine("2.13.0", "13.0", [("H100", (9, 0))], ["H100"], "TensorRT-RTX 1.6.1.120")
MISMATCHES = {
    "refuses Hopper GPUs. Run: pip install 'tensorrt-rtx>=1.6,<1.7'": {
        "tensorrt": "TensorRT-RTX 1.7.0.1"
    },
    "built for the CPU only": {"cuda": None, "gpus": []},
    "driver is new enough for CUDA 13.0": {"gpus": []},
    "torch 2.9.1 is not supported": {"torch": "2.9.1"},
    "absent. The suites can test other backends": {"tensorrt": None, "why_missing": "absent"},
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_doctor_says_how_to_fix_a_mismatch(monkeypatch, capsys, message):
    monkeypatch.setattr(
        doctor, "examine", lambda: dataclasses.replace(HOPPER, **MISMATCHES[message])
    )
    assert run("doctor") == 1
    [problem] = [x for x in capsys.readouterr().out.splitlines() if x.startswith("Problem")]
    assert message in problem
    assert list(doctor.problems(HOPPER)) == []
