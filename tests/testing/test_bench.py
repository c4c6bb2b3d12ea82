"""The benchmark harness. No test here depends on how long anything takes."""

import contextlib
import copy
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from bench import workloads
from refcompiler.errors import OptionError
from refcompiler.testing import adapters
from refcompiler.testing.adapters import own
from refcompiler.testing.benchmark import baselines, runs, scheduler, tables, variants
from refcompiler.testing.benchmark.timer import Timer
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.isolation import Worker
from refcompiler.testing.runner.target import Target
from tools import compact_baseline

from ..saved_runs import saved_run

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def rows(times, **fields):
    return runs.rows_of(saved_run(times, **fields)["benchmarks"])


def prepare(backend, workload):
    what = {"module": "bench.workloads", "name": f"bench/{workload}", "frontend": "", "twice": True}
    timer = Timer(adapters.load(backend), CPU)
    result = timer.run({"step": "prepare", "with": what})
    timer.run({"step": "finish", "with": {}})
    return result


def one_percent_off(gm, example_inputs):
    return lambda *args: [y * 1.01 for y in gm(*args)]


def test_a_wrong_backend_is_not_timed():
    result = prepare(f"{__name__}:one_percent_off", "five_ops/float32")
    assert (result.outcome, result.figures) == (Outcome.WRONG, {})


def test_the_interrupted_model_has_pytorch_between_two_engines():
    figures = prepare("refcompiler", "interrupted/float32").figures
    assert (figures["segments"], figures["fallbacks"]) == (2, ["aten.lgamma.default"])
    assert figures["executor"] == "simulator" and figures["compile_cached"] is not None


class Watched(own.RefCompiler):
    """Says, as its fallbacks, how many earlier modules are still in memory."""

    def __init__(self):
        self.earlier = weakref.WeakSet()

    def compile(self, request):
        gc.collect()
        compiled, left = super().compile(request), {str(len(self.earlier)): ""}
        self.earlier.update([request.module, compiled.run])
        return adapters.Compiled(compiled.run, lambda: adapters.Placement(1, [], left))


def test_a_finished_workload_is_freed_since_that_measures_its_memory():
    what = {"module": "bench.workloads", "name": "bench/interrupted/float32", "frontend": ""}
    with contextlib.closing(Worker(f"{__name__}:Watched", "cpu")) as worker:
        for step, arguments in [("prepare", {**what, "twice": False}), ("finish", {})] * 2:
            result, _ = worker.run({"step": step, "with": arguments}, 300)
            assert result.outcome is Outcome.PASSED
            assert step == "finish" or result.figures["fallbacks"] == ["0"]


def test_autocast_is_skipped_unless_claimed_but_has_its_reference():
    assert prepare("aot_eager", "small_resnet/b1/autocast").outcome is Outcome.SKIPPED
    assert prepare("eager", "small_resnet/b1/autocast").outcome is Outcome.PASSED


def test_the_line_up_names_the_simulator_and_has_nobody_twice():
    target = Target.choose("refcompiler", "cpu", ["min_block_size=2"])
    field = variants.selected_variants(target, True, ["inductor freezing=true", "refcompiler"])
    assert [variant.label for variant in field] == [
        "pytorch",
        "refcompiler-on-simulator,min_block_size=2",
        "refcompiler-on-simulator,min_block_size=2+torch.compile",
        *("inductor,freezing=true", "iree", "onnxruntime", "openvino", "refcompiler-on-simulator"),
    ]


@pytest.mark.parametrize(("text", "message"), [("nope", "unknown backend"), ("", "expected NAME")])
def test_a_backend_that_is_asked_for_must_exist(text, message):
    with pytest.raises(OptionError, match=message):
        variants.selected_variants(Target.choose("eager", "cpu", []), False, [text])


def test_a_usual_peer_that_is_missing_is_skipped():
    case = workloads.workloads.by_id["bench/five_ops/float32"]
    workload = scheduler.Workload(workloads.__name__, case)
    missing = variants.Variant("missing", variants.PEER, "missing")
    with contextlib.closing(
        scheduler.Scheduler(CPU, {workload: [missing]}, scheduler.Effort(turns=1))
    ) as running:
        result = running.result(workload, missing)
    assert result.outcome is Outcome.SKIPPED and "unknown backend 'missing'" in result.message


def test_the_baseline_is_the_latest_run_of_the_same_kind(tmp_path):
    times, notes = {("a", "pytorch"): 2, ("a", "mine"): 1}, []
    saved = {
        "0001": saved_run(times, "2026-02-01"),
        "0002": saved_run(times, "2026-01-01"),
        "other-gpu": saved_run(times, "2026-03-01", hardware="H200"),
        "other-executor": saved_run(times, "2026-03-01", executor="simulator"),
        "only-eager": saved_run({("a", "pytorch"): 2}, "2026-03-01"),
        "broken": {"machine_info": {}},
    }
    for name, content in saved.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    path, _ = baselines.latest(saved["0001"]["machine_info"], tmp_path, notes.append)
    assert path.name == "0001.json" and len(notes) == 1 and "broken.json" in notes[0]


def test_the_gate_follows_the_ratio_and_not_the_time():
    def run(**pairs):
        names = ("pytorch", "mine")
        return rows({(k, name): x[i] for k, x in pairs.items() for i, name in enumerate(names)})

    before = run(slow_day=(2, 1), worse=(2, 1), gone=(2, 1), left_out=(2, 1))
    now = run(slow_day=(6, 3), worse=(1, 0.6), added=(1, 9))
    changes = baselines.changes(before, now, lambda row: row.workload == "left_out")
    assert [(str(change).partition("[")[2], change.fails(15)) for change in changes] == [
        ("slow_day-mine]: 0.500 -> 0.500 (+0.0%)", False),
        ("worse-mine]: 0.500 -> 0.600 (+20.0%)", True),
        ("added-mine]: new", False),
        ("gone-mine]: vanished", True),
    ]


def test_interruptions_and_a_change_of_speed_leave_the_ratio_alone():
    own, eager = [[2, 7, 7], [7, 4, 9], [9, 9, 4]], [[1, 1, 6], [1, 1, 1], [2, 2, 7]]
    assert scheduler.paired_ratio(own, eager) == 2


@pytest.mark.parametrize(
    ("times", "fails"),
    [
        ([1.05], False),
        ([1.1, 1.1], False),
        ([1.2, 1.2], True),
        ([1.9, 1.0, 1.1], False),
        ([1.2, 1.1, 1.2], True),
        ([1.1, 1.2, 1.2], True),
        ([1.2, None, None], True),  # a measurement that fails excuses nothing
    ],
)
def test_the_gate_measures_again_until_two_agree(times, fails):
    first, *later = times
    before, now = (rows({("a", "pytorch"): 1, ("a", "mine"): x}) for x in (1, first))

    def measure(names):
        return [(name, x, x) for name in names if (x := later.pop(0))]

    [change] = baselines.settled(baselines.changes(before, now, bool), 15, measure)
    assert (change.fails(15), later) == (fails, [])


@pytest.mark.parametrize(("device_time", "fails"), [(0.95, [False, True]), (0.5, [True, False])])
def test_a_row_that_waits_for_the_gpu_is_gated_on_its_time(device_time, fails):
    before, faster_host, all_slower = (
        rows({("a", "pytorch"): eager, ("a", "mine"): own})[1]
        for eager, own in [(4, 1), (2, 1), (8, 2)]
    )
    before.figures["device_time"] = device_time
    assert [baselines.Change("a", before, x).fails(15) for x in (faster_host, all_slower)] == fails


class LosesSteps(adapters.Adapter):
    """Keeps the prompt in the cache, but no later token."""

    name = "loses_steps"

    def compile(self, request):
        def run(tokens, start):
            module = request.module if tokens.shape[1] > 1 else copy.deepcopy(request.module)
            return module(tokens, start)

        return adapters.Compiled(run)


def test_decoding_is_checked_over_several_steps():
    result = prepare(f"{__name__}:LosesSteps", "small_llama/float32")
    assert result.outcome is Outcome.WRONG and result.message.startswith("call 4")


def test_the_summary_has_queued_ratios_and_decoding():
    times = {"m/first_token": (8, 2), "m/next_token": (1, 1)}
    run = rows({(k, x): times[k][i] for k in times for i, x in enumerate(["pytorch", "mine"])})
    for row, queued in zip(run, [1, 8, 0.5, 1], strict=True):
        row.figures.update(queued=queued, error=0.002, added_memory=1.5)
    text = " ".join("".join(tables.summary(run)).replace("|", "").split())
    assert "m/next_token 1000 / 500 (2.0e-03)" in text and "mine 2000 1000 1000 1.5" in text
    assert "pytorch 2 0.50 m/next_token 1.00 4.00 m/first_token 8.00" in text


def test_a_rival_counts_at_its_best_setting_in_each_row():
    names = ("pytorch", "mine", "mine,tuned=true", "rival", "rival,fast=true")
    times = {"a": (8, 1, 2, 2, 4), "b": (8, 4, 1, 8, 2)}
    lines = tables.summary(rows({(k, x): times[k][i] for k in times for i, x in enumerate(names)}))
    as_given, at_its_best, unmeasured = ["1.00", "2.00"], ["0.50", "0.50"], ["-"] * 4
    cells = [line.replace("|", "").split() for line in lines]
    assert ["rival", "2", *as_given, *at_its_best, *unmeasured] in cells


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run["machine_info"].update(refcompiler_schema=2), "has schema 2"),
        (lambda run: run["machine_info"].clear(), "did not write it"),
        (lambda run: run.pop("datetime"), "lacks 'datetime'"),
        (lambda run: run["benchmarks"][0]["stats"].update(median=0), "not a positive number"),
        (lambda run: run["benchmarks"][0].update(group=None), "not text"),
        (lambda run: run.update(benchmarks=[3]), "not subscriptable"),
    ],
)
def test_a_bad_run_is_refused(tmp_path, damage, message):
    damage(content := saved_run({("a", "pytorch"): 1}))
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(runs.RunError, match=message):
        runs.read(tmp_path / "run.json")


@pytest.mark.parametrize(("answers", "load"), [([90, 40, 0], 0), ([90], 90), (["[N/A]"], 0)])
def test_a_gpu_that_stays_busy_is_noticed(monkeypatch, answers, load):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("", (), {"uuid": 0}))
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: answers.pop(0))
    monkeypatch.setattr(scheduler, "_IDLE_SECONDS", 600 if len(answers) > 1 else -1)
    assert scheduler._other_load(torch.device("cuda")) == load


def test_saving_comparing_and_the_gate(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which would turn timing off

    def bench(*options):
        fixed = ["-k", "five_ops", "--backend", "aot_eager", "--device", "cpu"]
        command = [sys.executable, "-m", "pytest", ROOT / "bench", *fixed, *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    first = bench("--benchmark-compare", "--bench-chart", "chart.svg")
    assert first.returncode == 0 and "so nothing was compared" in first.stdout, first.stdout
    assert "five_ops/float32</text>" in (tmp_path / "chart.svg").read_text()
    (path,) = tmp_path.glob(".benchmarks/*/*/*.json")
    content = json.loads(path.read_text())
    reference, own = content["benchmarks"]
    assert reference["extra_info"]["ratio"] == 1 and own["extra_info"]["queued"] > 0
    assert 0 < reference["extra_info"]["error"] == own["extra_info"]["error"] < 1e-6
    assert own["stats"]["median"] <= own["extra_info"]["p99"] <= own["stats"]["max"] * 1.0001

    own["extra_info"]["ratio"] = 1e-9
    content["benchmarks"].append({**own, "name": "test_latency[renamed]"})
    path.write_text(json.dumps(content))
    gated = bench("--bench-gate", "50")
    failures = gated.stdout.partition("The gate of 50% failed:")[2]
    assert gated.returncode == 1 and "2 passed" in gated.stdout, gated.stdout
    assert gated.stdout.count("Measuring again") == 1 and "the median of" in failures
    assert "aot_eager]: 0.000 ->" in failures and "[renamed]: vanished" in failures

    small = tmp_path / "small.json"
    content["benchmarks"].pop()
    path.write_text(json.dumps(content))
    small.write_text(compact_baseline.compacted([path, path]))
    assert "aot_eager]: 0.000 ->" in bench(f"--benchmark-compare={small}").stdout

    content["machine_info"]["hardware"] = "another"
    path.write_text(json.dumps(content))
    refused = bench(f"--benchmark-compare={path}")
    assert refused.returncode == 4 and "its hardware is 'another'" in refused.stderr
