"""Loading a backend, what its claims skip, and what the suite can see of where ops ran."""

import fnmatch
import importlib.util
import json
import re
import subprocess
import sys

import pytest
import torch

from refcompiler.errors import OptionError
from refcompiler.testing import adapters
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.cases import Case, Dynamic, Random
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results import expectations
from refcompiler.testing.runner import catalog, execution
from refcompiler.testing.runner.target import Target

CPU = torch.device("cpu")
SINE = Case("sine", torch.sin, [Random(4)])


def plain(gm, example_inputs):
    return gm.forward


def scaled(gm, example_inputs, options=None):
    return lambda *args: [y * (options or {}).get("by", 1) for y in gm(*args)]


class Modest(adapters.Eager):
    dtypes = (torch.float32,)
    dynamic_shapes = False


def test_option_values():
    words = ["a=1", "b=0.5", "c=true", "d=None", "e=torch.float16", "f=[1, 'x']", "g=x=y", "h="]
    values = [1, 0.5, True, None, torch.float16, [1, "x"], "x=y", ""]
    assert parse_options(words) == dict(zip("abcdefgh", values, strict=True))
    assert parse_options(["a=__import__('os')"]) == {"a": "__import__('os')"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eager", ["fast"], "expected key=value"),
        ("eager", ["a=1", "a=2"], "a is given twice"),
        ("eager", ["a=1"], "eager takes no options"),
        (f"{__name__}:plain", ["a=1"], "has no `options` parameter"),
        ("refcompiler", ["min_block=1"], "did you mean 'min_block_size'"),
        ("inductor", ["speed=9"], "Inductor has no option speed"),
        ("nope", [], "one of: .*inductor, .*iree, .*onnxruntime, openvino, .*refcompiler"),
        (f"{__name__}:CPU", [], "is a device, which is not callable"),
        ("no_such_package:backend", [], "No module named 'no_such_package'"),
    ],
)
def test_a_bad_backend_or_option(name, options, message):
    with pytest.raises(OptionError, match=message):
        Target.choose(name, "cpu", options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "refcompiler.testing.adapters.openvino", raising=False)
    with pytest.raises(OptionError, match=r"pip install 'refcompiler\[openvino\]'"):
        adapters.load("openvino")


def test_options_reach_the_backend():
    name = f"{__name__}:scaled"
    assert execution.run_case(SINE, adapters.load(name), CPU).outcome is Outcome.PASSED
    assert execution.run_case(SINE, adapters.load(name, {"by": 2}), CPU).outcome is Outcome.WRONG
    blocked = adapters.load("refcompiler", {"min_block_size": 9})
    assert "min_block_size" in execution.run_case(SINE, blocked, CPU).message


@pytest.mark.parametrize(
    ("argument", "fields", "reason"),
    [
        (Random(4, dtype=torch.float16), {}, "torch.float16"),
        (Random(Dynamic(2, 3, 4)), {}, "dynamic shapes"),
        (Random(4), {"options": {"torch_executed_ops": ()}}, "the option torch_executed_ops"),
        (Random(4), {"options": {"enable_autocast": True}}, "the option enable_autocast"),
        (Random(4), {"accelerated": ["sin"]}, "segment reporting"),
    ],
)
def test_an_unclaimed_capability_skips(argument, fields, reason):
    result = execution.run_case(Case("c", torch.sin, [argument], **fields), Modest(), CPU)
    assert (result.outcome, result.message) == (Outcome.SKIPPED, f"eager does not claim {reason}")


def test_a_plain_callable_claims_every_dtype_and_dynamic_shapes():
    case = Case("c", torch.sin, [Random(Dynamic(2, 3, 4), dtype=torch.bfloat16)])
    result = execution.run_case(case, adapters.load(f"{__name__}:plain"), CPU)
    assert (result.outcome, result.unobserved) == (Outcome.PASSED, ["fallbacks", "segments"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.compiler.disable(torch.sin), "the backend was never called"),
        (lambda x: torch.compiler.disable(torch.sin)(x + 1), "Dynamo broke the graph"),
    ],
)
def test_work_that_never_reaches_the_backend_is_a_fallback(model, message):
    result = execution.run_case(Case("c", model, [Random(4)]), adapters.load("aot_eager"), CPU)
    assert result.outcome is Outcome.FALLBACK and message in result.message


def test_workers_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for device, indices in ((None, [0, 1, 2, 0]), ("cuda", [0, 1, 2, 0]), ("cuda:2", [2] * 4)):
        assert [Target.choose("eager", device, [], n).device.index for n in range(4)] == indices


# Each has cases that pass, and faults or fallbacks that the committed expectations must list.
SLICES = {
    "inductor": "operators/matmul/float32 layers/encoder_layer/float32 dynamic/flatten/float32"
    " layers/conv2d-norm/float16 semantics/mutation/swap-inputs special-values/tiny/expm1/1e-10",
    "iree": "operators/matmul/float32 layers/encoder_layer/float32 dynamic/flatten/float32"
    " layers/conv2d-norm/float16 semantics/mutation/input 64-bit/int64/floor-divide"
    " operators/nan-and-inf/maximum/float32 special-values/huge/sin special-values/argmax/float32"
    " special-values/whole/floor-divide",
    "onnxruntime": "operators/matmul/float32 dynamic/flatten/float32 graph-breaks/view-after-break"
    " 64-bit/int64/sum special-values/tiny/log1p/1e-10 layers/attention-bool-mask-hides-a-row",
    "openvino": "operators/matmul/float32 operators/add/bfloat16 layers/encoder_layer/float32"
    " calls/earlier_outputs_survive",
}


@pytest.mark.parametrize("backend", SLICES)
@pytest.mark.slow
def test_a_slice_of_each_backend_meets_its_expectations(backend, tmp_path):
    if backend != "inductor" and importlib.util.find_spec(backend) is None:
        pytest.skip(f"needs the extra {backend}")
    folder, report = catalog.suite_folder(), tmp_path / "report.json"
    files = {x.id: sys.modules[x.job["module"]].__file__ for x in catalog.entries_in(folder)}
    nodes = [f"{files[case_id]}::{case_id}" for case_id in SLICES[backend].split()]
    options = ["--backend", backend, "--device", "cpu", "--report-json", report]
    run = subprocess.run([sys.executable, "-m", "pytest", *nodes, *options], capture_output=True)
    assert run.returncode == 0, run.stdout.decode()
    content = json.loads(report.read_text())
    assert {"passed", "wrong"} <= content["totals"].keys() and "skipped" not in content["totals"]
    assert (content["stale"], content["unobserved"]) == ([], ["segments"])


@pytest.mark.parametrize("backend", [*SLICES, "torch_tensorrt"])
def test_each_documented_fault_is_in_the_expectations(backend):
    folder = catalog.suite_folder()
    page = (folder.parent / "docs" / "results.md").read_text(encoding="utf-8")
    sections = {re.sub(r"\W", "", x.partition("\n")[0]).lower(): x for x in page.split("\n## ")}
    listed = re.findall(r"\| `(\S+/\S+)` \|$", sections[backend.replace("_", "")], re.MULTILINE)
    facts = {"device": "cuda" if backend == "torch_tensorrt" else "cpu"}
    known = expectations.read(folder / "expectations" / f"{backend}.txt", facts)
    faults = {key for key in known if known[key].outcome in (Outcome.WRONG, Outcome.CRASHED)}
    assert listed and set(listed) - faults == set()
    ids = {entry.id for entry in catalog.entries_in(folder)}
    assert [key for key in known.keys() - ids if not fnmatch.filter(ids, key)] == []
