"""The tests that time a workload: those of `bench/`, and those made from a user's cases."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pytest

from refcompiler.testing.benchmark.scheduler import Effort, Scheduler, Workload
from refcompiler.testing.benchmark.timer import points_of
from refcompiler.testing.benchmark.variants import PEER, Variant
from refcompiler.testing.cases import Case
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.target import target_of

# A test that fails or skips submits no timings, which pytest-benchmark would warn about.
may_not_submit = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
# A test that does its own timing keeps here a function that returns new `samples` and a `ratio`.
MEASURE = pytest.StashKey[Callable[[], Mapping[str, Any]]]()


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
    for name in ("samples", "ratio", "queued", "device_time"):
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


def planned(item: pytest.Item) -> tuple[Workload, str, Variant] | None:
    """What a test will ask the scheduler for."""
    if isinstance(item, OwnLatency):
        return item.row
    if "scheduler" not in getattr(item, "fixturenames", ()):
        return None
    given = item.callspec.params  # type: ignore[attr-defined]
    return given["workload"], given["point"], given["contestant"]


def scheduler_for(
    config: pytest.Config, items: Iterable[pytest.Item], is_timing: bool, again: bool = False
) -> Scheduler:
    plan: dict[Workload, list[Variant]] = {}
    for workload, _, variant in filter(None, map(planned, items)):
        plan.setdefault(workload, []).append(variant)
    effort = Effort(
        compiles_twice=is_timing and not (again or config.getoption("bench_compile_once")),
        jobs=config.getoption("bench_jobs"),
        timeout=3 * config.getoption("case_timeout"),
        **({} if is_timing else {"turns": 1, "calls": 1, "queued_calls": 1}),
    )
    target = target_of(config)
    return Scheduler(target.device, plan, effort, target.claims)


def measure_again(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> Iterator[tuple[str, float, float]]:
    """Each test's name, median and ratio. New processes measure them, as each has its own luck."""
    with contextlib.closing(scheduler_for(config, items, is_timing=True, again=True)) as scheduler:
        for item in items:
            if row := planned(item):
                workload, point, variant = row
                if (result := scheduler.result(workload, variant)).outcome is Outcome.PASSED:
                    samples, ratio = (result.figures[name][point] for name in ("samples", "ratio"))
                    yield item.name, statistics.median(samples), ratio
            elif MEASURE in item.stash:
                figures = item.stash[MEASURE]()
                yield item.name, statistics.median(figures["samples"]), figures["ratio"]
