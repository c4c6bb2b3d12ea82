"""Latency of compiled models against eager. Each model's results are checked before timing."""

import pytest

from refcompiler.testing.benchmark.plugin import replayed, selected_variants
from refcompiler.testing.benchmark.scheduler import Workload
from refcompiler.testing.benchmark.timer import points_of
from refcompiler.testing.benchmark.variants import PEER
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.target import target_of

from . import workloads


def row_name(case, point):
    return case.id.removeprefix("bench/") + (f"/{point}" if case.is_dynamic else "")


def pytest_generate_tests(metafunc):
    variants = selected_variants(metafunc.config)
    cases = workloads.ON_DEVICE[target_of(metafunc.config).device.type]
    rows = [
        pytest.param(
            workload, point, variant, id=f"{row_name(workload.case, point)}-{variant.label}"
        )
        for workload in [Workload(workloads.__name__, case) for case in cases]
        for point in points_of(workload.case)
        for variant in variants
    ]
    metafunc.parametrize(("workload", "point", "contestant"), rows)


@replayed
# A test that fails or skips submits no timings, which pytest-benchmark would warn about.
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_latency(submit, scheduler, workload, point, contestant):
    variant = contestant  # saved runs record the parameter under that name
    result = scheduler.result(workload, variant)
    verdict = f"{result.outcome.value}: {result.message}"
    if result.outcome in (Outcome.SKIPPED, Outcome.UNSUPPORTED):
        pytest.skip(verdict)
    if result.outcome is not Outcome.PASSED:
        if variant.role == PEER:
            pytest.xfail(verdict)
        pytest.fail(verdict, pytrace=False)
    figures = dict(result.figures)
    for name in ("samples", "ratio", "device_time"):
        figures[name] = figures[name].get(point)
    submit(row_name(workload.case, point), variant, figures.pop("samples"), figures)
