"""The tests that time a workload: those of `bench/`, and those made from a user's cases."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from refcompiler.testing.benchmark.scheduler import Scheduler, Workload
from refcompiler.testing.benchmark.timer import points_of
from refcompiler.testing.benchmark.variants import PEER, Variant
from refcompiler.testing.cases import Case
from refcompiler.testing.outcomes import Outcome

# A test that fails or skips submits no timings, which pytest-benchmark would warn about.
may_not_submit = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")


def rows(
    workloads: Iterable[Workload], variants: Iterable[Variant]
) -> Iterator[tuple[str, tuple[Workload, str, Variant]]]:
    """The id and the parameters of each test."""
    for workload in workloads:
        for point in points_of(workload.case):
            for variant in variants:
                yield f"{_name(workload.case, point)}-{variant.label}", (workload, point, variant)


def _name(case: Case, point: str) -> str:
    return case.id.removeprefix("bench/") + (f"/{point}" if case.is_dynamic else "")


def measure(
    submit: Callable[..., None],
    scheduler: Scheduler,
    workload: Workload,
    point: str,
    variant: Variant,
) -> None:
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
    submit(_name(workload.case, point), variant, figures.pop("samples"), figures)


class OwnLatency(pytest.Function):
    """A test like those of `bench/test_latency.py`, in a file that holds only cases."""

    def __init__(self, *, row: tuple[Workload, str, Variant], **arguments: Any) -> None:
        @may_not_submit
        def test_latency(submit: Callable[..., None], scheduler: Scheduler) -> None:
            measure(submit, scheduler, *row)

        super().__init__(callobj=test_latency, **arguments)
        self.row = row

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def planned(item: pytest.Item) -> tuple[Workload, Variant] | None:
    """What a test will ask the scheduler for."""
    if isinstance(item, OwnLatency):
        return item.row[0], item.row[2]
    if "scheduler" not in getattr(item, "fixturenames", ()):
        return None
    given = item.callspec.params  # type: ignore[attr-defined]
    return given["workload"], given["contestant"]
