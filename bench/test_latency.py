"""Latency of a compiled model beside eager's. Each is checked before it is timed."""

import pytest

from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.target import target_of
from refcompiler.testing.timing.arena import Workload
from refcompiler.testing.timing.contestants import PEER
from refcompiler.testing.timing.plugin import line_up, replayed
from refcompiler.testing.timing.stopwatch import points_of

from . import workloads


def row_name(case, point):
    return case.id.removeprefix("bench/") + (f"/{point}" if case.is_dynamic else "")


def pytest_generate_tests(metafunc):
    contestants = line_up(metafunc.config)
    cases = workloads.ON_DEVICE[target_of(metafunc.config).device.type]
    rows = [
        pytest.param(workload, point, who, id=f"{row_name(workload.case, point)}-{who.label}")
        for workload in [Workload(workloads.__name__, case) for case in cases]
        for point in points_of(workload.case)
        for who in contestants
    ]
    metafunc.parametrize(("workload", "point", "contestant"), rows)


@replayed
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")  # by one that fails
def test_latency(submit, arena, workload, point, contestant):
    result = arena.result(workload, contestant)
    verdict = f"{result.outcome.value}: {result.message}"
    if result.outcome in (Outcome.SKIPPED, Outcome.UNSUPPORTED):
        pytest.skip(verdict)
    if result.outcome is not Outcome.PASSED:
        if contestant.role == PEER:
            pytest.xfail(verdict)
        pytest.fail(verdict, pytrace=False)
    figures = dict(result.figures)
    for name in ("samples", "ratio", "device_time"):
        figures[name] = figures[name].get(point)
    submit(row_name(workload.case, point), contestant, figures.pop("samples"), figures)
