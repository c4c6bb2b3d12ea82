"""Requirements and profiles, the kinds of fault, and what the dispatcher is seen to run."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from refcompiler.errors import OptionError
from refcompiler.testing import Adapter, Compiled, Refused, adapters, requirements
from refcompiler.testing.cases import Case, Cases, Dynamic, Net, Random
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.execution import run_case
from refcompiler.testing.runner.target import Target

from .. import team

CPU = torch.device("cpu")
X = Random(4, 8)
SPECIAL = torch.tensor([1.0, torch.nan, torch.inf, -2.0])


class Runs(Adapter):
    name, training = "runs", True

    def __init__(self, function, **claims):
        vars(self).update(claims, function=function)

    def compile(self, request):
        return Compiled(self.function)


def result_of(model, run, *args, claims=None, **fields):
    return run_case(Case("c", model, args, **fields), Runs(run, **claims or {}), CPU)


def test_the_page_lists_each_requirement_under_its_profile():
    page = (Path(__file__).parents[2] / "docs" / "specification.md").read_text()
    listed = {
        number: (title, section.partition("\n")[0].strip("`"))
        for section in page.split("\n## ")
        for number, title in re.findall(r"\| (\d\.\d) \| \*\*(.+?)\.\*\*", section)
    }
    assert listed == {n: (x, requirements.profile_of(n)) for n, x in requirements.TITLES.items()}


@pytest.mark.parametrize(
    ("model", "argument", "fields", "cited"),
    [
        (torch.sin, X, {}, ["1.1"]),
        (torch.log, X, {}, ["1.1", "2.1"]),
        (torch.sin, SPECIAL, {}, ["2.1"]),
        (torch.sin, X, {"requirement": "2.2"}, ["2.2"]),
        (torch.t, X, {"segments": 1}, ["1.1", "3.1", "6.1"]),
        (lambda x: x.relu_() + 1, X, {}, ["3.2"]),
        (torch.sin, Random(Dynamic(2, 3, 5)), {}, ["4.1", "4.2"]),
        (torch.sin, X, {"training": True}, ["5.1"]),
        (torch.sin, X, {"options": {"enable_autocast": True}}, ["6.3"]),
        (torch.sin, X, {"breaks_graph": True}, ["7.1"]),
    ],
)
def test_a_case_cites_what_it_exercises(model, argument, fields, cited):
    assert result_of(model, model, argument, **fields).requirements == cited


def test_an_unknown_requirement_or_profile_is_refused():
    with pytest.raises(ValueError, match=r"cites '9\.9'"):
        Cases("mine").add("sine", torch.sin, X, requirement="9.9")
    with pytest.raises(OptionError, match="no profile 'speed'; choose from core"):
        Target.choose("eager", "cpu", [], profiles=["core,speed"])


def also_negates(x):
    return x.neg_().neg().sin()


@pytest.mark.parametrize(
    ("model", "run", "argument", "fault"),
    [
        (torch.sin, torch.cos, X, ("value", "critical", ["1.1"])),
        (torch.sin, lambda x: x.sin() * 1.0001, X, ("value", "minor", ["1.1"])),
        (torch.sin, lambda x: x.sin() / 0, X, ("value", "critical", ["1.1"])),
        (torch.sin, lambda x: x.sin()[1:], X, ("shape", "critical", ["1.2"])),
        (torch.sin, lambda x: [x.sin()], X, ("shape", "critical", ["1.2"])),
        (torch.sin, lambda x: x.sin().double(), X, ("dtype", "major", ["1.3"])),
        (torch.sin, also_negates, X, ("mutation", "critical", ["1.4"])),
        (lambda x: x.relu_() + 1, lambda x: x.relu() + 1, X, ("mutation", "critical", ["3.2"])),
        (torch.t, lambda x: x.t().clone(), X, ("alias", "major", ["3.1"])),
        (torch.neg, lambda x: -x.nan_to_num(), SPECIAL, ("special value", "major", ["2.1"])),
        # The worst fault gives the kind, and the others are still cited.
        (torch.log, torch.zeros_like, X, ("value", "critical", ["1.1", "2.1"])),
        (torch.sin, torch.cos, Random(Dynamic(2, 3, 5)), ("value", "critical", ["1.1", "4.1"])),
    ],
)
def test_a_wrong_result_has_a_kind_a_severity_and_requirements(model, run, argument, fault):
    result = result_of(model, run, argument)
    assert (result.kind, result.severity, result.violates) == fault
    assert result.stage == "first call"


def test_a_fault_outside_the_core_does_not_hide_a_later_one_inside_it():
    factors = iter([1, 1, 2])
    result = result_of(torch.t, lambda x: x.t() * next(factors), X)
    assert (result.kind, result.stage, result.violates) == ("value", "later call", ["1.1", "3.1"])


def refuses(gm, example_inputs):
    raise Refused("no")


def test_the_stage_that_failed():
    ranged = Random(Dynamic(2, 3, 5))
    assert result_of(torch.sin, lambda x: x.sin()[:3], ranged).stage == "other shape"
    detached = result_of(torch.square, lambda x: x * x.detach(), X, training=True)
    assert (detached.stage, detached.violates) == ("backward", ["1.1", "5.1"])
    refused = run_case(Case("c", torch.sin, [X]), adapters.load(f"{__name__}:refuses"), CPU)
    assert (refused.outcome, refused.stage) == ("unsupported", "compile")


def test_a_crash_keeps_its_stage_and_its_ops():
    target = Target.choose(f"{team.__name__}:DiesWhileLinking", "cpu", [])
    with contextlib.closing(target.worker()) as worker:
        result, _ = worker.run(catalog.find("operators/add/float32").job, 60)
    assert (result.outcome, result.stage, result.violates) == ("crashed", "link", ["1.5"])
    assert result.ops == {"aten.add": ["float32"]}


@pytest.mark.parametrize(
    ("model", "run", "argument", "outcome"),
    [
        (torch.t, lambda x: x.t().clone(), X, "passed"),
        (torch.t, lambda x: -x.t(), X, "wrong"),
        (torch.log, lambda x: x.log().nan_to_num(), X, "passed"),
        (torch.sin, lambda x: x.sin() / 0, X, "wrong"),
        (torch.sin, also_negates, X, "wrong"),
        (torch.sin, torch.cos, SPECIAL, "skipped"),
        (torch.relu_, torch.relu, X, "skipped"),
    ],
)
def test_only_the_claimed_profiles_bind(model, run, argument, outcome):
    result = result_of(model, run, argument, claims={"profiles": ["core"]})
    assert (result.outcome, result.unclaimed) == (outcome, False)


def test_an_unclaimed_dtype_counts_against_a_claimed_profile():
    result = result_of(torch.sin, torch.sin, X, claims={"dtypes": [torch.int8]})
    assert (result.outcome, result.unclaimed, list(result.ops)) == ("skipped", True, ["aten.sin"])


@pytest.mark.parametrize("option", [{"autocast_tolerance": 100}, {"enable_autocast": True}])
def test_a_backends_option_never_loosens_the_oracle(option):
    claims = {"backend_options": option}
    assert result_of(torch.sin, torch.zeros_like, X, claims=claims).outcome == "wrong"
    assert result_of(torch.sin, lambda x: x.sin() * 1.0001, X, claims=claims).outcome == "wrong"


@pytest.mark.parametrize("backend", [team.KernelPerOp, team.ReportsSegments])
def test_segment_counts_bind_only_those_who_claim_that_partitioning(backend):
    case, adapter = Case("c", lambda x: x.sin().cos().exp(), [X], segments=2), backend()
    result = run_case(case, adapter, CPU)
    assert result.outcome == "passed"
    assert "segments" not in result.unobserved
    adapter.profiles = ["torch-tensorrt"]
    result = run_case(case, adapter, CPU)
    assert (result.kind, result.stage, result.violates) == ("segment", "placement", ["6.1"])


def test_segments_may_spell_ops_with_colons():
    adapter = team.KernelPerOp()
    adapter.forced_fallback = True
    assert (
        run_case(Case("c", torch.sin, [X], accelerated=["sin"]), adapter, CPU).outcome == "passed"
    )


def in_numpy(x):
    return torch.from_numpy(np.sin(x.contiguous().numpy())).clone().view(x.shape)


@pytest.mark.parametrize(
    ("run", "dispatched"),
    [
        (lambda x: x.sin().abs(), ["aten.abs", "aten.sin"]),
        (lambda x: in_numpy(x).abs(), ["aten.abs"]),
        (lambda x: in_numpy(x).square().sqrt(), ["aten.pow", "aten.sqrt"]),  # under other names
        (lambda x: torch.from_numpy(abs(in_numpy(x).numpy())), []),
    ],
)
def test_the_dispatcher_is_observed(run, dispatched):
    result = result_of(lambda x: x.sin().abs(), run, X)
    assert (result.outcome, result.computes, result.dispatched) == ("passed", True, dispatched)


@pytest.mark.parametrize("training", [False, True])
def test_a_backend_that_does_nothing_runs_every_op_in_pytorch(training):
    model = Net(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0), nn.Flatten(0)))
    case = Case("c", model, [X], training=training)
    result = run_case(case, adapters.load(f"{team.__name__}:forward"), CPU)
    assert result.dispatched == ["aten.addmm", *["aten.mm", "aten.sum"] * training]
    assert set(result.dispatched) < set(result.ops)


def test_the_simulator_is_not_observed():
    result = run_case(
        Case("c", torch.sin, [X], one_frontend=True), adapters.load("refcompiler"), CPU
    )
    assert (result.dispatched, result.unobserved) == (None, ["dispatch"])
